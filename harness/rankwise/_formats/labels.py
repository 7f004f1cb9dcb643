"""A bundle with labels in place of its secrets, as it is stored, and with them put back."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from rankwise import _secrets
from rankwise._formats import schema
from rankwise._formats.schema import Failure, Manifest
from rankwise._secrets import known, search

if TYPE_CHECKING:
    from rankwise._formats.archive import Bundle


def cut(failure: Failure) -> Failure:
    return schema.load(Failure, _secrets.cut_data(schema.dump(failure)))


def stored(bundle: "Bundle") -> "Bundle":
    # A URL's password in the id or the cause may be spelt out in the sources too.
    for text in (bundle.manifest.test, bundle.failure.causes[0].summary):
        for span in search.anywhere(text):
            known.add(span.secret)
    files, omitted = {}, dict(bundle.manifest.omitted)
    for name, file in bundle.files.items():
        if (data := _secrets.label_file(name, file.data)) is None:
            omitted[name] = "it is binary, and holds a secret"
        else:
            files[_secrets.label_id(name)] = replace(file, data=data)
    manifest = replace(
        _changed(bundle.manifest, _secrets.label_id, _secrets.label),
        omitted={_secrets.label_id(name): why for name, why in omitted.items()},
        arguments=tuple(_secrets.label_words(bundle.manifest.arguments)),
    )
    return replace(bundle, manifest=manifest, failure=cut(bundle.failure), files=files)


def restored(bundle: "Bundle") -> "Bundle":
    """With the secrets that this process can supply. Any other keeps its label as a stand-in."""
    restore = _secrets.restore

    def in_json(text: str) -> str:
        return restore(text, lambda value: json.dumps(value)[1:-1])

    # A secret that could lead out of the bundle's folder stays a label.
    def in_name(name: str) -> str:
        return name if {"..", ""} & set(restore(name).split("/")) else restore(name)

    options = [tuple(map(restore, option)) for option in bundle.manifest.secret_options]
    supplied = [each for each in options if not any(map(_secrets.LABEL.search, each))]
    manifest = replace(
        _changed(bundle.manifest, in_name, in_json),
        arguments=sum(supplied, bundle.manifest.arguments),
        secret_options=tuple(each for each in options if each not in supplied),
    )
    files = {
        in_name(name): replace(file, data=os.fsencode(restore(os.fsdecode(file.data))))
        for name, file in bundle.files.items()
    }
    return replace(bundle, manifest=manifest, files=files)


def lacking(bundle: "Bundle", with_files: bool) -> list[str]:
    """The variables that would supply what is still a label in a `restored` bundle."""
    texts = [json.dumps(schema.dump(replace(bundle.manifest, omitted={})))]
    for name, file in bundle.files.items() if with_files else ():
        texts += [name, os.fsdecode(file.data)]
    return sorted({variable for text in texts for variable in _secrets.variables_in(text)})


def _changed(
    manifest: Manifest, name: Callable[[str], str], setting: Callable[[str], str]
) -> Manifest:
    layout = manifest.layout
    return replace(
        manifest,
        test=name(manifest.test),
        before=tuple(map(name, manifest.before)),
        layout=schema.BundleLayout(
            name(layout.file),
            name(layout.root),
            name(layout.directory),
            tuple(map(name, layout.imports)),
            layout.configuration and name(layout.configuration),
        ),
        settings={key: setting(text) for key, text in manifest.settings.items()},
        schedule=manifest.schedule and setting(manifest.schedule),
    )
