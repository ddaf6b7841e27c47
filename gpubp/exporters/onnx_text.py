"""Python's string methods as ONNX nodes, on tensors of shape (row_count,).

The operator StringNormalizer is not used: it depends on the locales that the host has installed.
"""

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from gpubp.exporters.onnx_builder import GraphBuilder, declare_tensor, import_onnx

_CODE_POINTS = (*range(0xD800), *range(0xE000, 0x30000))  # higher ones have no case or variants
_WHITESPACE = r"\t-\r\x1c-\x1f\x85\pZ"  # str.isspace, as the inside of an RE2 character class
_CASED = r"[\p{Lu}\p{Ll}\p{Lt}ªº]"
_CASE_IGNORABLE = r"[\p{Mn}\p{Me}\p{Cf}\p{Lm}\p{Sk}'.:\xb7\x{387}\x{2018}\x{2019}\x{2024}\x{2027}]"


@cache
def make_translation_table(convert: Callable[[str], str]) -> dict[str, str]:
    """Return the result of `convert` for each character that it changes."""
    characters = map(chr, _CODE_POINTS)
    return {old: new for old in characters if (new := convert(old)) != old}


def add_match(graph: GraphBuilder, text: str, pattern: str) -> str:
    """Add `re.fullmatch`, with a pattern in RE2's syntax."""
    return graph.add_node("RegexFullMatch", text, pattern=pattern)


def add_suffix(graph: GraphBuilder, text: str, suffix: str) -> str:
    return graph.add_node("StringConcat", text, graph.add_literal(suffix, object))


def add_findall(graph: GraphBuilder, text: str, pattern: str) -> str:
    """Add `re.findall`. The result has shape (row_count, max_match_count), padded with ""."""
    return graph.add_node("Tokenizer", text, mark=0, mincharnum=1, pad_value="", tokenexp=pattern)


def _add_empty_column(graph: GraphBuilder, tokens: str) -> str:
    shape = graph.add_node("Concat", graph.add_node("Shape", tokens, end=1), [1], axis=0)
    empty = graph.add_node("Expand", graph.add_literal("", object), shape)
    return graph.add_node("Concat", tokens, empty, axis=1)


def add_search(graph: GraphBuilder, text: str, pattern: str) -> str:
    """Add the first match of `pattern`, or "" if there is none."""
    matches = _add_empty_column(graph, add_findall(graph, text, pattern))
    return graph.add_node("Gather", matches, 0, axis=1)


def add_strip(graph: GraphBuilder, text: str, characters: str = _WHITESPACE) -> str:
    return add_search(graph, text, f"(?s)[^{characters}](.*[^{characters}])?")


def _add_join(graph: GraphBuilder, tokens: str) -> str:
    """Add `"".join` of each row, as a loop that concatenates adjacent pairs until one is left."""
    body = GraphBuilder(f"{graph.prefix}join_{len(graph.nodes)}/")
    step, condition, state = (body.prefix + name for name in ("step", "condition", "tokens"))
    padded, end = _add_empty_column(body, state), np.iinfo(np.int64).max
    even = body.add_node("Slice", padded, [0], [-1], [1], [2])
    odd = body.add_node("Slice", padded, [1], [end], [1], [2])
    pairs = body.add_node("StringConcat", even, odd)
    width = body.add_node("Gather", body.add_node("Shape", pairs), 1)
    has_more = body.add_node("Greater", width, 1)
    inputs = [declare_tensor(step, np.int64, []), declare_tensor(condition, bool, [])]
    inputs.append(declare_tensor(state, object))
    outputs = [declare_tensor(has_more, bool, []), declare_tensor(pairs, object)]
    proto = import_onnx().helper.make_graph(body.nodes, "join", inputs, outputs, body.constants)
    joined = graph.add_node("Loop", "", True, _add_empty_column(graph, tokens), body=proto)
    return graph.add_node("Gather", joined, 0, axis=1)


def add_space_collapse(graph: GraphBuilder, text: str) -> str:
    """Add `" ".join(text.split())`."""
    words = add_suffix(graph, add_findall(graph, text, f"[^{_WHITESPACE}]+"), " ")
    return add_strip(graph, _add_join(graph, words))


def _add_character_split(graph: GraphBuilder, text: str) -> str:
    return graph.add_node("Tokenizer", text, mark=0, mincharnum=1, pad_value="", separators=[""])


def _add_replacement(graph: GraphBuilder, characters: str, table: Mapping[str, str]) -> str:
    replaced = graph.add_lookup(characters, table, "")
    is_unchanged = graph.add_node("Equal", replaced, graph.add_literal("", object))
    return graph.add_node("Where", is_unchanged, characters, replaced)


def add_translate(graph: GraphBuilder, text: str, table: Mapping[str, str]) -> str:
    """Add `str.translate`. No value of `table` may be empty."""
    if not table:
        return text
    return _add_join(graph, _add_replacement(graph, _add_character_split(graph, text), table))


def add_lower(graph: GraphBuilder, text: str) -> str:
    """Add `str.lower`, in which a capital sigma at the end of a word becomes a final sigma."""
    characters = _add_empty_column(graph, _add_character_split(graph, text))  # separates the rows
    flat = graph.add_node("Reshape", characters, [-1])
    is_kept = graph.add_node("Not", add_match(graph, flat, _CASE_IGNORABLE))
    is_cased = graph.add_node("Compress", add_match(graph, flat, _CASED), is_kept)
    is_cased = graph.add_node("Concat", [False], is_cased, [False], axis=0)
    index = graph.add_node("CumSum", graph.add_cast(is_kept, np.int64), 0)  # in is_cased
    index = graph.add_node("Reshape", index, graph.add_node("Shape", characters))
    before, after = (
        graph.add_node("Gather", is_cased, graph.add_node("Add", index, step)) for step in (-1, 1)
    )
    is_sigma = graph.add_node("Equal", characters, graph.add_literal("Σ", object))
    ends_word = graph.add_node("And", before, graph.add_node("Not", after))
    is_final = graph.add_node("And", is_sigma, ends_word)
    characters = graph.add_node("Where", is_final, graph.add_literal("ς", object), characters)
    return _add_join(graph, _add_replacement(graph, characters, make_translation_table(str.lower)))
