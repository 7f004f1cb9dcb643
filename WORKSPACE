workspace(name = "rankwise")

load("//third_party:offline.bzl", "skip_default_downloads")
load("//third_party:repositories.bzl", "rankwise_repositories")

rankwise_repositories()

skip_default_downloads()
