"""What Metal's compiler does and clang does not: it refuses some C++, and it binds a kernel's arguments."""

import re

_ADDRESS_SPACES = {"device", "constant", "threadgroup", "thread"}
# The sources are formatted, so a `*` or `&` that touches the word before it declares something.
_DECLARATOR = re.compile(r"((?:\b[a-z]+ )*)[\w:]+(?:<[^<>;()]*>)?[*&](?=[ >),])")
_REFUSED = {
    "Metal has no such type or statement": r"\b(double|long long|goto|virtual|new|delete|try|throw|std::)",
    "Metal has no long long": r"\du?ll\b",
    "a keyword of Metal is used as a name": r"\b(kernel|vertex|fragment|sampler)\b(?!,)|\b(int|u32|float) half\b",
    "Metal 3.1 has no lambdas": r"(?:[=(,]|return) ?\[[&=\w, ]*\] ?[({]",
    "a static variable needs `constant`": r"\bstatic (?!constant\b)[\w ]+ =",
}
_KERNEL = re.compile(r"\[\[kernel, max_total_threads_per_threadgroup\((\d+)\)\]\] void (\w+)\((.*)\) \{")
_POSITIONS = ("threadgroup_position_in_grid", "simdgroup_index_in_threadgroup", "thread_index_in_simdgroup")


def complaints(source: str) -> list[str]:
    """The errors that Metal's compiler would report for `source` and clang would not."""
    found, depth = [], 0
    for line in source.splitlines():
        if line.startswith("#line") or re.match(r"(namespace \w+ \{)", line):
            continue
        reasons = [reason for reason, pattern in _REFUSED.items() if re.search(pattern, line)]
        if any(_ADDRESS_SPACES.isdisjoint(words.split()) for words in _DECLARATOR.findall(line)):
            reasons.append("a pointer or reference needs an address space")
        if depth == 0 and re.match(r"(?!using|constant)[\w ]+ \w+(\[\w*\])? =", line):
            reasons.append("a variable outside a function needs `constant`")
        depth = max(depth + line.count("{") - line.count("}"), 0)  # The end of a namespace would make it -1.
        found += [f"error: {reason}: {line}" for reason in reasons]
    return found


def as_cpp(source: str) -> str:
    """The same source, with the attributes of its `[[kernel]]` function turned into a `SimulatedKernel`."""
    kernel = _KERNEL.search(source)
    if kernel is None:
        return source
    threads, name, signature = kernel.groups()
    parameters = re.findall(r"([\w *]+?) (\w+) \[\[(\w+)(?:\((\d+)\))?\]\],? ?", signature)
    arguments, buffers = [], 0
    for kind, _, attribute, index in parameters:
        if attribute == "buffer" and not buffers >> int(index) & 1 and re.search(r"\b(device|constant)\b", kind):
            arguments.append(f"reinterpret_cast<{kind}>(given->buffers[{index}])")
            buffers |= 1 << int(index)
        elif (attribute, index) == ("threadgroup", "0"):
            arguments.append(f"reinterpret_cast<{kind}>(given->threadgroup_memory)")
        elif attribute in _POSITIONS and kind == "uint":
            arguments.append(f"given->{attribute}")
        else:
            return f'#error "{name} has a bad argument with [[{attribute}]]"'
    plain = f"static void {name}({', '.join(f'{kind} {variable}' for kind, variable, _, _ in parameters)}) {{"
    run = f"[](const SimulatedArguments* given) {{ {name}({', '.join(arguments)}); }}"
    fields = f"{run}, {buffers}u, {str('[[threadgroup(' in signature).lower()}, {threads}"
    exported = (
        f'extern "C" __attribute__((visibility("default"))) const SimulatedKernel simulated_{name} = {{{fields}}};'
    )
    return f"{source.replace(kernel[0], plain)}{exported}\n"
