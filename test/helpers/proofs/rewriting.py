"""The changes that let the verifier read the compiler's PTX, and finish. None moves a line."""

import collections
import re
from typing import NamedTuple

_TOKEN = re.compile(
    r"//[^\n]*|(?P<brace>[{}])|(?P<guard>@!?[%\w]+\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>\s[^;]*)?;"
    r"|\.[^;{\n]*|[\w$]+:"
)
_ARITHMETIC = re.compile(
    r"(abs|add|and|bf[ei]|copysign|cvt|div|ex2|fma|ld\.param|lg2|lop3|mad|max|min|mma|mov|movmatrix|mul|neg"
    r"|not|or|prmt|rcp|redux|rem|rsqrt|selp|setp?|sh[flr]|shfl|sqrt|sub|tanh|xor)\."
)
_RESPELLINGS = {
    # The manual's default, which the verifier refuses.
    r"\.collector::a::discard": "",
    # It follows no carry, so `ptx.mad_wide` becomes the one instruction that it stands for.
    r"{ \.reg \.b32 a, b; mov\.b64 {a, b}, (\S+); mad\.lo\.cc\.u32 a, (\S+), (\S+), a; madc[^;]*; "
    r"mov\.b64 (\S+), {a, b}; }": r"mad.wide.u32 \4, \2, \3, \1;",
    # It follows a 2-CTA MMA only if that has all of tensor memory.
    r"\b256(;\s*tcgen05\.(?:de)?alloc)": r"512\1",
}


class _Statement(NamedTuple):
    token: re.Match
    results: set  # The registers that it writes, if it does nothing else.
    needs: set  # Those that it reads, but for the values that it stores.


def alone(ptx, entry):
    """Without the other entries, whose registers have the same names."""
    others = re.finditer(rf"^\.visible \.entry (?!{entry}\().*?\n\n}}$", ptx, re.S | re.M)
    return _edited(ptx, dict.fromkeys(others, ""))


def respelled(ptx):
    for pattern, replacement in _RESPELLINGS.items():
        ptx = re.sub(pattern, replacement, ptx)
    return ptx


def sliced(ptx):
    """Without the arithmetic on data, which would take most of the verifier's time and memory.

    Every access to memory, barrier and branch stays, with all that its address and its predicate come from.
    """
    statements = _statements(ptx)
    needed = _sources(statements)({name for each in statements if not each.results for name in each.needs})
    return _edited(ptx, {each.token: "" for each in statements if each.results and not each.results & needed})


def anchored(ptx, entry, tables):
    """With one more parameter, from which all global addresses count but those in the parameters `tables`.

    The verifier knows no bit of a pointer, and a realigned row branches on the low ones. So the kernel is
    given plain numbers for its addresses, and each is added to that pointer only as it is used.
    """
    statements, edits = _statements(ptx), {}
    sources = _sources(statements, through=r"%rd|\w+_param_")
    for token, *_ in statements:
        address = ".global" in token["opcode"] and re.search(r"\[(%rd\d+)(?=[]+])", token[0])
        if address and not sources({address[1]}) & tables:
            moved = token[0].replace(address[0], "[at")
            edits[token] = (
                f"{{ .reg .b64 at; ld.param.b64 at, [memory]; add.s64 at, at, {address[1]}; {moved} }}"
            )
    return re.sub(rf"(\.entry {entry}\([^)]*)", r"\1, .param .u64 memory", _edited(ptx, edits))


def _statements(ptx):
    found, scopes = [], []
    for token in _TOKEN.finditer(ptx):
        if token["brace"] == "{":
            scopes.append(token.start())
        elif token["brace"]:
            scopes.pop()
        elif opcode := token["opcode"]:
            results, operands = "", token["operands"] or ""
            if _ARITHMETIC.match(opcode) and ".cc" not in opcode:
                results, operands = re.fullmatch(r"\s*({[^}]*}|[^,]*),(.*)", operands, re.S).groups()
            elif re.match(r"st(matrix)?\.", opcode):
                operands = " ".join(re.findall(r"\[.*?\]", operands))
            texts = results, f"{token['guard'] or ''} {operands}"
            found.append(_Statement(token, *(_names(each, scopes[1:2]) for each in texts)))
    return found


def _names(text, scope):
    """Inline assembly uses the same names for its own registers in each of its blocks."""
    names = re.findall(r"%?\b[a-zA-Z]\w*", text)
    return {name if re.match(r"%|\w+_param_", name) else f"{name} in {scope}" for name in names}


def _sources(statements, through=""):
    """A function from registers to all that their values may come from, by way of names of this pattern."""
    direct = collections.defaultdict(set)
    for _, results, needs in statements:
        for result in results:
            direct[result] |= {name for name in needs if re.match(through, name)}

    def closure(names):
        found = set()
        while names:
            found |= names
            names = {source for name in names for source in direct[name]} - found
        return found

    return closure


def _edited(ptx, edits):
    parts, at = [], 0
    for token, text in edits.items():
        parts += [ptx[at : token.start()], text, "\n" * (token[0].count("\n") - text.count("\n"))]
        at = token.end()
    return "".join([*parts, ptx[at:]])
