"""What a path means: patterns with {label} and {split}, stated or inferred from plain trees."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import takewhile

from vqtok.errors import UsageError
from vqtok.sources.names import container_suffix
from vqtok.tokens.splits import SPLIT_WORDS, split_named

# A folder's or container's subfolders. The key "" marks one that holds pictures itself.
Tree = dict[str, "Tree"]

_WILDCARDS = {
    "*": "[^/]*",
    "**": ".*",
    "**/": "(?:.*/)?",
    "{split}": "(?P<split>[^/]+?)",
    "{label}": "(?P<label>[^/]+)",
    "{label**}": "(?P<label>.+)",
}
_WORDS = "|".join(SPLIT_WORDS)
# train, val2017 or train-0001, and nothing else.
_EXACT = re.compile(rf"({_WORDS})(\d{{4}})?([-_ ](\d+|of))*", re.IGNORECASE)
# A word within a name: seg_train, trainA, TestSet.
_CAMEL = "(?<=[a-z])(?=[A-Z])"
_MENTION = re.compile(
    rf"(?:(?<![A-Za-z])|{_CAMEL})(?i:{_WORDS})\d*(?:(?![A-Za-z])|{_CAMEL}|(?=set|data))"
)
_HUB_SHARD = re.compile(r"(?!(data|part|shard|chunk)-)[\w.]+-\d{5}-of-\d{5}[^/]*\.parquet")
_HUB_LAYOUT = "**/{split}-*-of-*.parquet/*"


class Layout:
    """The first pattern that matches a path says what it means."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = tuple(dict.fromkeys(patterns))
        self._compiled = [_compiled(pattern) for pattern in self.patterns]

    def match(self, path: str) -> tuple[str | None, str | None, str | None]:
        """The pattern, the label and the split."""
        for pattern, compiled in zip(self.patterns, self._compiled, strict=True):
            if found := compiled.fullmatch(path):
                parts = found.groupdict()
                split = parts.get("split")
                return pattern, parts.get("label"), split and split_named(split)
        return None, None, None

    def under(self, folder: str) -> tuple[str, ...]:
        """The patterns that could match a path which starts with `folder`."""

        def could_match(pattern: str) -> bool:
            fixed = takewhile(lambda part: "**" not in part, pattern.removeprefix("./").split("/"))
            pairs = zip(fixed, folder.split("/")[:-1], strict=False)
            return all(_compiled(part).fullmatch(name) for part, name in pairs)

        return tuple(filter(could_match, self.patterns))

    def matching(self, path: str) -> set[str]:
        return {p for p, c in zip(self.patterns, self._compiled, strict=True) if c.fullmatch(path)}


def infer(
    folders: Collection[str], inputs: Sequence[str], earlier: Sequence[str], *, classes: bool
) -> Layout:
    """From the paths of the folders that hold pictures, and of several inputs, each ending in /.

    The `earlier` patterns come first, so that what is stored keeps its meaning.
    """
    shards = {f for f in folders if _HUB_SHARD.fullmatch(f[:-1].rpartition("/")[2])}
    tree = _tree(folder for folder in folders if folder not in shards)
    patterns = _patterns(tree)
    if not patterns:  # each of several inputs may be a data set of its own
        within = (f.removeprefix(i) for i in inputs for f in folders if f.startswith(i))
        patterns = [_literal(i) + p for p in _patterns(_tree(within)) for i in inputs]
    patterns = [pattern for pattern in patterns if classes or "{label}" not in pattern]
    layout = Layout([*earlier, *([_HUB_LAYOUT] if shards else []), *patterns])
    for folder in sorted(set(folders) - shards):
        check_splits(layout, folder, tree)
    return layout


def check_splits(layout: Layout, folder: str, tree: Tree | None = None) -> None:
    """Stop if a folder's names suggest a split that its pictures would not get.

    `tree` has its siblings, where those are known.
    """
    _, label, split = layout.match(folder + "_")
    parts = folder.split("/")[:-1]
    for depth, name in enumerate(parts):
        siblings, tree = tree or {}, (tree or {}).get(name)
        if split not in (None, "train") or (mentioned := _split_in(name)) in (None, split):
            continue
        others = [sibling for sibling in siblings if sibling and sibling != name]
        if _is_exact(name):  # among bus/ and car/, train/ is a class
            is_class = label == name == parts[-1] and len(others) > 1
            is_doubtful = mentioned != "train" or bool(others and not is_class)
        else:  # and so are bullet_train/ and test_tube/ among others
            splits = [found for found in map(_split_in, others) if found]
            is_most = label != name or 3 * len(splits) + 1 > 2 * len(others)
            is_doubtful = bool(set(splits) - {mentioned}) and is_most
        if is_doubtful:
            start = "/".join([*["*"] * depth, _template(name)])
            classes = [f"{start}/{{label}}/*"] if len(parts) == depth + 2 else []
            raise UsageError(
                f"{'/'.join(parts[: depth + 1])}: its name suggests a split, but the folders have "
                f"no plain layout. Say what they mean, as in `layout={[*classes, f'{start}/**']}`, "
                "or with {label} if it is a class. Pass `layout='none'` if they mean nothing."
            )


def is_split_file(name: str) -> bool:
    """Whether a container's own name says its split."""
    return _is_exact(name) or _HUB_SHARD.fullmatch(name) is not None


def _patterns(tree: Tree, *, in_split: bool = False) -> list[str]:
    names = [name for name in tree if name]
    if not in_split and (templates := _split_templates(names)):
        return _split_patterns(tree, templates)
    # Containers only divide a data set up, so the contents of one kind count as one folder's.
    packed: defaultdict[str, list[Tree]] = defaultdict(list)
    for name in names:
        packed[container_suffix(name)].append(tree[name])
    folders = [name for name in names if not container_suffix(name)]
    packed.pop("", None)
    patterns = [
        f"*{suffix}/{pattern}"
        for suffix, trees in sorted(packed.items())
        for pattern in _patterns(_merged(trees), in_split=in_split)
    ]
    if len(folders) == 1:
        inner = _patterns(tree[folders[0]], in_split=in_split)
        patterns += [f"{_literal(folders[0])}/{pattern}" for pattern in inner]
    elif sum("" in tree[name] for name in folders) > 1:
        patterns += [f"*{suffix}/**" for suffix in sorted(packed)]  # which are no classes
        patterns.append("{label}/**" if any(len(tree[n]) > 1 for n in folders) else "{label}/*")
    return patterns


def _split_templates(names: list[str]) -> list[str]:
    """Siblings are splits if all are named so, or if two differ in nothing but their split."""
    splits: defaultdict[str, set[str | None]] = defaultdict(set)
    for name in filter(_split_in, names):
        splits[_template(name)].add(_split_in(name))
    exact = list(filter(_is_exact, names))
    is_plain = len(exact) == len(names) or len(set(map(_split_in, exact))) > 1
    templates = {_template(name) for name in exact if is_plain}
    templates |= {template for template, found in splits.items() if len(found) > 1}
    return sorted(templates, key=lambda template: (-len(template), template))


def _split_patterns(tree: Tree, templates: list[str]) -> list[str]:
    layout = Layout(templates)
    splits: defaultdict[tuple[str, str | None], list[Tree]] = defaultdict(list)
    for name in sorted(filter(None, tree)):
        template, _, split = layout.match(name)
        if template:
            splits[template, split].append(tree[name])
    trees = {key: _merged(parts) for key, parts in splits.items()}
    inner = {key: _patterns(tree, in_split=True) for key, tree in trees.items()}
    labelled = {pattern: None for patterns in inner.values() for pattern in patterns}
    classes = {name for key in trees if inner[key] for name in trees[key]}
    # Beside train/cat/ and train/dog/, val/cat/ is a class and val/images/ is not.
    unlabelled = [
        f"{template}/{_literal(name)}/**"
        for (template, split), tree in trees.items()
        for name in tree.keys() - classes - {""}
        if len(tree) == 1 and not inner[template, split] and any(p[0] == "{" for p in labelled)
    ]
    deepest_first = sorted(labelled, key=lambda pattern: pattern.startswith("{"))
    return [*unlabelled, *(f"{t}/{p}" for t in templates for p in [*deepest_first, "**"])]


def _is_exact(name: str) -> bool:
    return _EXACT.fullmatch(name.removesuffix(container_suffix(name))) is not None


def _split_in(name: str) -> str | None:
    found = _MENTION.search(name)
    return split_named(found[0]) if found else None


def _template(name: str) -> str:
    """seg_train_01 gives seg_{split}_*."""
    suffix = container_suffix(name)
    before, after = _MENTION.split(name.removesuffix(suffix), maxsplit=1)
    return "{split}".join(re.sub(r"\d+", "*", _literal(part)) for part in (before, after)) + suffix


def _literal(name: str) -> str:
    return re.sub(r"[*{}]+", "*", name)


def _tree(folders: Iterable[str]) -> Tree:
    root: Tree = {}
    for folder in folders:
        node = root
        for name in folder.split("/"):
            node = node.setdefault(name, {})
    return root


def _merged(trees: list[Tree]) -> Tree:
    if len(trees) == 1:
        return trees[0]
    children = defaultdict(list)
    for tree in trees:
        for name, child in tree.items():
            children[name].append(child)
    return {name: _merged(parts) for name, parts in children.items()}


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> re.Pattern[str]:
    text, named = "", set()
    for number, part in enumerate(re.split(r"(\{[^{}]*\}|\*\*/?|\*)", pattern.removeprefix("./"))):
        if number % 2 and part not in _WILDCARDS:
            raise UsageError(
                f"`layout={pattern!r}`: {part} means nothing. Use {{split}}, {{label}}, "
                "{label**}, * and **."
            )
        name = part.strip("{*}/") if number % 2 else ""
        text += f"(?P={name})" if name in named else _WILDCARDS.get(part) or re.escape(part)
        named |= {name} - {""}
    return re.compile(text, re.DOTALL)
