"""Which split each pair is in: by a list, else by its folders' names, else by its own name."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from fcnkit.core.errors import InputError
from fcnkit.data.files.inventory import PICTURE_SUFFIXES, File, Index, normalised
from fcnkit.data.files.names import SPLIT_WORDS, is_derived, read_name, words_of
from fcnkit.data.files.text import MAX_TEXT_BYTES, ends_of, head_of, read_json, read_lines
from fcnkit.data.labels.pair import Pair
from fcnkit.data.layouts.base import EVERY_SPLIT, UNUSED, Found, Layout, Search
from fcnkit.data.layouts.folders import CVAT_FILES, VOC_LISTS

_SPLITS = ("train", "val", "eval", "test")
_LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", ".json")
_TEXT_SUFFIXES = (*_LIST_SUFFIXES, ".yaml", ".yml")
_BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".mat", ".pkl", ".npy", ".npz")
_FLAG = re.compile(r"(?i)\bis[_ ]?(train|val|test)")
_OTHER_TASKS = re.compile("(^|/)ImageSets/(Main|Layout|Action)/")
_HEADER = re.compile(r"(?i)[\W_]*(id|image|file|name|path)\D*")
_MEASUREMENT = re.compile(r"\d+[\s,;].*\d\.\d")
_SPLIT_WORD = re.compile("(?i)" + "|".join(SPLIT_WORDS))
_PICTURE = re.compile(
    rf"(?i)[^\t,;\"]+?(?:{'|'.join(map(re.escape, PICTURE_SUFFIXES))})(?![^\s,;\"])"
)

Groups = dict[str, list[Found]]
Row = tuple[str | None, str]  # an entry's split, and its line


def assign_splits(layout: Layout, search: Search) -> None:
    choices = (choice.pattern.text for choice in (search.images, search.masks) if choice)
    is_stated = any("{split}" in text for text in choices)
    groups = defaultdict(list, {} if is_stated else _Lists(layout, search).read())
    layout.other_lists = [name for name in groups if name not in _SPLITS]
    from_lists = {name for name in groups if name in _SPLITS}
    listed = {id(each) for name in from_lists for each in groups[name]}
    unlisted: list[Found] = []
    for each, split in zip(layout.found, _own_splits(layout.found), strict=True):
        if id(each) not in listed:
            (unlisted if split in from_lists else groups[split]).append(each)
    if unlisted:
        layout.notes.append(
            f"{len(unlisted)} labelled images are in no split's list and are left out, such as "
            f"{(unlisted[0].image or unlisted[0].labels).path}"
        )
    if "eval" in groups and (free := [name for name in ("val", "test") if name not in groups]):
        groups[free[0]] = groups.pop("eval")
    _refuse_two_labels(layout)
    for name, members in groups.items():
        layout.splits[name] = list(dict.fromkeys(_pairs(members)))
        layout.faults[name] += [each.outcome for each in members if isinstance(each.outcome, str)]
    _keep_apart(layout)

    main = [
        name for name, pairs in layout.splits.items() if pairs and name not in layout.other_lists
    ]
    if len(main) == 1 and main != ["train"] and not has_unlabelled_train(layout, search):
        layout.splits["train"] = layout.splits.pop(main[0])  # what holds all the data is no split
        layout.faults["train"] += layout.faults.pop(main[0], [])
        layout.only_split = main[0]


def has_unlabelled_train(layout: Layout, search: Search) -> bool:
    """Then labelled images of another split are held out, though they are the only ones."""
    used = {path for pair in layout.pairs for path in pair.files}
    others = (search.entry(file) for file in search.pictures if file.path not in used)
    return not search.masks and any(
        entry.split == "train" and not is_derived(entry.folders) for entry in others
    )


def _pairs(members: list[Found]) -> Iterator[Pair]:
    return (each.outcome for each in members if isinstance(each.outcome, Pair))


def _own_splits(found: list[Found]) -> list[str]:
    """`test_01.jpg` names a split. `test_tube_01.jpg` does only beside a `train_tube_01.jpg`."""
    stems = [(each.image or each.labels).stem if not each.split else "" for each in found]
    names = [read_name(stem) if _SPLIT_WORD.search(stem) else None for stem in stems]
    are_splits = len({name.split for name in names if name} - {None}) > 1
    return [
        each.split or (name and (are_splits or name.says_no_more) and name.split) or "train"
        for each, name in zip(found, names, strict=True)
    ]


def _refuse_two_labels(layout: Layout) -> None:
    first: dict[object, Found] = {}
    for each in layout.found:
        if each.image and (other := first.setdefault(each.image.path, each)) is not each:
            layout.faults[EVERY_SPLIT].append(
                f"{each.image.path} is labelled in {other.labels.path} and again in "
                f"{each.labels.path}; keep one, or choose with --masks"
            )


def _keep_apart(layout: Layout) -> None:
    """An image that is listed as held out is never trained on."""
    training = layout.splits.get("train", [])
    for name in ("val", "eval", "test"):
        held = set(layout.splits.get(name, []))
        kept = [pair for pair in training if pair not in held]
        if training and not kept and len(held) == len(training):
            layout.notes.append(f"{name} lists the same images as train, so it is no split")
            del layout.splits[name]
        elif len(kept) < len(training):
            count = len(training) - len(kept)
            layout.notes.append(f"{count} images are listed in train and {name}; train loses them")
            training = layout.splits["train"] = kept


class _Lists:
    """The files that list a split's images, or give each image's split."""

    def __init__(self, layout: Layout, search: Search) -> None:
        self._layout, self._search = layout, search
        self._found = {
            file.path: each for each in layout.found for file in (each.labels, each.image) if file
        }

    def read(self) -> Groups:
        lists: dict[str, dict[File, list[Found]]] = defaultdict(dict)
        for file in self._search.files:
            if file.suffix not in _LIST_SUFFIXES or file.path in self._found:
                continue
            if _OTHER_TASKS.search(file.relative):
                self._layout.roles[file.path] = UNUSED
            elif file.path not in self._layout.roles and file.path.is_file():
                for name, members in self._groups(file).items():
                    lists[name][file] = members
        if not lists and len({*_own_splits(self._layout.found)}) == 1:
            for file in filter(self._may_give_splits, self._search.files):
                self._refuse_unread(file)
        groups: Groups = {}
        for name, by_file in lists.items():
            # Beside `train.txt`, a `trainval.txt` is read only when --split names it.
            plain = [file for file in by_file if self._is_only_a_split(file)] or list(by_file)
            groups |= {file.stem: by_file[file] for file in by_file if file not in plain}
            groups[name] = [each for file in plain for each in by_file[file]]
            self._refuse_rivals(name, {file: by_file[file] for file in plain})
        if "train" in groups:
            groups["train"] += groups.get("default", [])  # CVAT's subset of all the rest
        return groups

    def _may_give_splits(self, file: File) -> bool:
        """Whether a file with no role names two splits and most images, in whatever form."""
        if file.path in self._layout.roles or file.path in self._found:
            return False
        if file.suffix not in _TEXT_SUFFIXES or file.stem in self._search.stems:
            return file.suffix in _BINARY_SUFFIXES and "split" in file.stem.lower()
        is_named = "split" in file.stem.lower()
        if not file.path.is_file() or not (is_named or _has_a_split_word(file)):
            return False
        text = ends_of(file.path, MAX_TEXT_BYTES // 2).decode(errors="replace")
        if not is_named and re.search(r'"annotations"\s*:', text):  # `train` may be a category
            return False
        splits = {SPLIT_WORDS.get(word.lower()) for word in {*re.findall("[A-Za-z]+", text)}}
        if len(splits - {None}) < 2 and not _FLAG.search(text.partition("\n")[0]):
            return False
        cells = {cell.strip() for cell in re.split(r"""[][{}"',;:/\\\t\n]|- """, text)}
        # Epochs and counts are numbers too.
        cells = {cell for cell in cells if is_named or not (cell.isdecimal() and len(cell) <= 3)}
        images = [each.image for each in self._layout.found if each.image]
        return 2 * sum(each.stem in cells or each.path.name in cells for each in images) > len(
            images
        )

    def _is_only_a_split(self, file: File) -> bool:
        is_word = file.stem.lower() in SPLIT_WORDS and file.stem.lower() != "trainval"
        return is_word or file.path in self._layout.list_files

    def _refuse_rivals(self, name: str, lists: dict[File, list[Found]]) -> None:
        """Lists for one split must be the same, or be those of different folders of images."""
        sets = {frozenset(map(id, members)): file for file, members in lists.items()}
        folders = [{each.labels.folders for each in lists[file]} for file in sets.values()]
        if name in _SPLITS and sum(map(len, folders)) > len(set().union(*folders)):
            first, second, *_ = sets.values()
            self._layout.faults[EVERY_SPLIT].append(
                f"{first.path} and {second.path} both list {name}, and differ; keep one of them in "
                "the data set's folder"
            )

    def _groups(self, file: File) -> Groups:
        """Nothing, if it is no list."""
        split = self._layout.list_files.get(file.path) or read_name(file.stem).split
        is_sure = self._is_only_a_split(file) and file.suffix == ".txt"
        if "/".join(file.folders).endswith(VOC_LISTS):
            split, is_sure = split or file.stem, True
        words = words_of(file.stem)
        if not is_sure and (file.stem in self._search.stems or {"class", "classes"} & {*words}):
            return {}
        is_wanted = "default" in words or "split" in file.stem.lower()
        try:
            rows = _rows(file, split, is_wanted)
        except InputError:
            if is_sure or (file.suffix != ".json" and (is_wanted or (split and "list" in words))):
                raise
            return {}
        if not is_sure and not is_wanted and _is_a_log([line for _, line in rows]):
            return {}
        targets = [self._target(line, file, name) for name, line in rows]
        if not is_sure and 2 * sum(each is not None for each in targets) <= len(rows):
            return {}
        if file.stem == "default":
            rows = [(file.stem, line) for _, line in rows]
        if rows and not any(name for name, _ in rows):
            self._refuse_unread(file)
            return {}
        return self._sorted(file, rows, targets)

    def _refuse_unread(self, file: File) -> None:
        if not any(each.split for each in self._layout.found):
            self._layout.roles[file.path] = "split list"
            self._layout.faults[EVERY_SPLIT].append(
                f"{file.path} may give the images' splits, in a form that fcnkit does not read; "
                "list them in train.txt and val.txt instead, and remove it"
            )

    def _sorted(self, file: File, rows: list[Row], targets: list[Found | File | None]) -> Groups:
        groups: Groups = defaultdict(list)
        entries = list(zip(rows, targets, strict=True))
        labelled = {name for (name, _), target in entries if isinstance(target, Found)}
        for place, ((name, line), target) in enumerate(entries):
            start = f"{file.path} has {line[:80]!r}"
            if not name:  # a title, or a row with no split
                if isinstance(target, Found):
                    why = f"{start}, which gives no split; write train, val or test"
                    self._layout.faults[EVERY_SPLIT].append(why)
            elif isinstance(target, Found):
                groups[name].append(target)
            elif place == 0 and (file.suffix != ".txt" or _HEADER.fullmatch(line)):
                continue
            elif not self._may_lack_labels(name, bool(target), name in labelled):
                why = (
                    f"{start}, but there is no mask of that name; add the mask or remove the entry"
                )
                groups[name].append(Found(why, None, file, name))
        self._layout.roles[file.path] = "split list"
        return groups

    def _may_lack_labels(self, split: str, has_image: bool, has_others: bool) -> bool:
        """A whole held-out split may be unlabelled, or single frames of some tools' exports."""
        if not has_others and (split == "test" or (has_image and split != "train")):
            return True
        return self._has_empty_frames and (has_image or bool(self._search.images))

    @cached_property
    def _has_empty_frames(self) -> bool:
        """CVAT lists the frames that nobody labelled, as do other tools."""
        is_cvat = any(file.stem + file.suffix in CVAT_FILES for file in self._search.files)
        return is_cvat or bool(self._layout.classes and self._layout.classes.by_name)

    @cached_property
    def _index(self) -> Index:
        files = []
        for each in self._layout.found:
            files += [file for file in (each.image, each.labels) if file and file.is_picture]
            if each.image and isinstance(each.outcome, Pair):  # Cityscapes' lists give only the id
                files.append(each.image._replace(stem=each.outcome.name.rpartition("/")[2]))
        return Index(dict.fromkeys(files))

    def _target(self, line: str, file: File, split: str | None) -> Found | File | None:
        """The labelled or unlabelled image that a line names, before any other columns."""
        cells = [cell.strip('" ') for cell in re.split("[\t,;]", line)]
        names = _PICTURE.findall(line)[:1] or [line, *filter(None, cells), line.split()[0]]
        for name in dict.fromkeys(map(normalised, names)):
            files = self._index.find(name, file, split, strict=False)
            found = {id(each): each for each in (self._found[one.path] for one in files)}
            if len(found) > 1:
                why = (
                    f"{file.path} has {line[:80]!r}, which may be {files[0].path} or "
                    f"{files[-1].path}; list the images with their folders"
                )
                return Found(why, None, file, split)
            if found:
                return found.popitem()[1]
            if unlabelled := self._search.index.find(name, file, split, strict=False):
                return unlabelled[0]
        return None


def _has_a_split_word(file: File) -> bool:
    return bool(_SPLIT_WORD.search(head_of(file.path).decode(errors="replace")))


def _rows(file: File, split: str | None, is_wanted: bool) -> list[Row]:
    """Each entry, with its split: from a column, a key or the file's name."""
    if not (split or is_wanted or _has_a_split_word(file)):
        return []
    if file.suffix == ".json":
        if file.path.stat().st_size > 64 << 20 or not re.search(rb'\[\s*"', head_of(file.path)):
            return []
        document = read_json(file.path)
        lists = document if isinstance(document, dict) else {split or "": document}
        return [
            (SPLIT_WORDS[key.lower()], name)
            for key, names in lists.items()
            if key.lower() in SPLIT_WORDS and isinstance(names, list)
            for name in names
            if isinstance(name, str) and name.strip()
        ]
    lines = [line.strip() for line in read_lines(file.path) if not line.startswith("#")]
    if lines and lines[0].startswith(","):  # pandas' index
        lines = [line.partition(",")[2] or line for line in lines]
    cells = (re.split(r'[\s,;"]+', line.lower()) for line in lines)
    column = [next(filter(None, map(SPLIT_WORDS.get, each)), None) for each in cells]
    if 2 * sum(map(bool, column)) >= len(lines) and len({*column} - {None}) > 1:
        return list(zip(column, lines, strict=True))
    return [(split, line) for line in lines if split or is_wanted]


def _is_a_log(lines: list[str]) -> bool:
    """Its rows are numbered, as images may be, and hold measurements."""
    return 2 * sum(bool(_MEASUREMENT.match(line)) for line in lines) > len(lines) and not (
        _HEADER.fullmatch(lines[0])
    )
