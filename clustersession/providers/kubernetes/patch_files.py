"""Reads the YAML or JSON of `pod=`. Only a client imports this, since it needs PyYAML."""

import json
import re
from typing import Any

import yaml

from clustersession.model.errors import BadInput

_TEXT = "tag:yaml.org,2002:str"
_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"
_ODD_SPACE = re.compile(r"^[ -]*[\u00a0\u2000-\u200b\u3000]|^[^#\n]*?\w:\u00a0", re.MULTILINE)
_CURLY_QUOTE = re.compile(r"^[^#\n]*?[:,\[-] *[\u2018\u201c]", re.MULTILINE)


def parse(text: str, what: str, text_fields: frozenset[str]) -> Any:
    """The one document. Under the keys `text_fields`, 010 and `no` stay as they were typed."""
    text = "\n".join(line.rstrip(" \t") for line in re.split(r"\r\n?|\n", text))
    for pattern, found in (
        (_ODD_SPACE, "a space that is not a plain one"),
        (_CURLY_QUOTE, "a curly quotation mark"),
    ):
        if match := pattern.search(text):
            line = text.count("\n", 0, match.end()) + 1
            raise BadInput(f"{what} has {found} in line {line}. Type it again in plain text.")
    try:
        if text.lstrip().startswith("{"):  # JSON may have tabs, and YAML may not.
            text = _without_tabs_if_json(text)
        loader = yaml.SafeLoader(text)
        documents = []
        while loader.check_node():
            root = loader.get_node()
            _prepare(root, what, text_fields, is_text=False, seen=set())
            documents.append(loader.construct_document(root))
    except yaml.MarkedYAMLError as error:
        is_tab = "'\\t'" in str(error.problem)
        problem = "it has a tab, and YAML takes only spaces" if is_tab else error.problem
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"{what} is not valid YAML in line {line}: {problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise BadInput(f"{what} is not valid YAML: {str(error).splitlines()[0]}.") from None
    documents = [each for each in documents if each is not None]
    if not documents:
        raise BadInput(f"{what} is empty.")
    if len(documents) > 1:
        raise BadInput(
            f"{what} has {len(documents)} documents, and must have only the pod's. Make the others "
            "with `kubectl apply`."
        )
    return documents[0]


def _without_tabs_if_json(text: str) -> str:
    try:
        json.loads(text)
    except ValueError:
        return text
    return text.replace("\t", " ")


def _prepare(
    node: Any, what: str, text_fields: frozenset[str], is_text: bool, seen: set[int]
) -> None:
    """Marks what is text, and refuses a repeated key, of which YAML would keep just the last."""
    if id(node) in seen:  # an alias
        return
    seen.add(id(node))
    if isinstance(node, yaml.ScalarNode):
        if (is_text and node.tag != _NULL) or node.tag.endswith((":timestamp", ":value")):
            node.tag = _TEXT
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _prepare(item, what, text_fields, is_text, seen)
    else:
        names = set()
        for key, value in node.value:
            name = str(key.value)
            if key.tag != _MERGE and name in names:
                raise BadInput(
                    f"{what} has {name!r} a second time in line {key.start_mark.line + 1}."
                )
            names.add(name)
            if key.tag != _MERGE and isinstance(key, yaml.ScalarNode):
                key.tag = _TEXT
            _prepare(value, what, text_fields, is_text or name in text_fields, seen)
