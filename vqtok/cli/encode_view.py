"""The summary that `encode` prints."""

from textwrap import shorten
from typing import TYPE_CHECKING

from rich.filesize import decimal

from vqtok.cli.output import counted, job_summary, listed, named, say, show_inputs

if TYPE_CHECKING:
    from vqtok.jobs.encode.result import EncodeResult


def show(result: "EncodeResult", frame: int) -> None:
    if result.dry_run:
        failed = f", {len(result.failed):,} failed" if result.failed else ""
        say(f"Dry run: {counted(result.images, 'image')} found{failed}, and nothing written")
        if result.units is not None:
            say(f"  plan: read {result.units_to_read:,} of {counted(result.units, 'unit')} of work")
        _show_meaning(result)
    elif picture := result.picture:
        rows, columns = picture["grid"]
        which = f" (frame {frame} of {picture['frames']})" if picture["frames"] > 1 else ""
        replacing = ", replacing the old file" if result.replaced else ""
        say(
            f"{result.output}: {rows} rows x {columns} columns of {result.model} tokens, "
            f"from {picture['width']}x{picture['height']} pixels{which}{replacing}"
        )
    else:
        place = result.output or "beside the images"
        place = f"{place}, part {result.part[0]}/{result.part[1]}" if result.part else place
        say(f"{place}: {job_summary(result.encoded, f'encoded with {result.model}', result)}")
        if result.output and result.images:
            _show_meaning(result)
            _show_changes(result)
        if result.multi_frame:
            say(f"  frame {frame} of {counted(result.multi_frame, 'multi-frame file')}")
    if result.tokens:
        sample = f" (of {result.measured:,})" if result.measured < result.images else ""
        dial = f" at realism {result.realism:g}" if result.realism else ""
        quality = "" if result.psnr is None else f", PSNR {result.psnr:.2f} dB{dial}{sample}"
        codes = "" if result.codes_used is None else f", {counted(result.codes_used, 'code')} used"
        rate = f"{result.bits_per_pixel:.3f} bits/pixel"
        say(f"  {counted(result.tokens, 'token')}, {rate}{codes}{quality}")
    _show_left_out(result)
    if result.part and not result.dry_run:
        if not (result.images or result.failed):
            say("  no work falls to this part; a lower --shard-size divides a small input further")
        say("  to finish the pack, run the same command without --part")
    if result.examples:
        say("  for example:")
    for example in result.examples:
        parts = [f"{key} {example[key]}" for key in ("split", "label") if example[key] is not None]
        parts += (
            [f'"{shorten(example["caption"], 60, placeholder="…")}"'] if example["caption"] else []
        )
        say(f"    {example['name']}{': ' if parts else ''}{', '.join(parts)}")


def _show_meaning(result: "EncodeResult") -> None:
    if not result.layout_inferred:
        say(f"  layout: {', '.join(result.layout) or 'none'}")
    elif result.layout:
        say(f"  layout: {named(result.layout)} (inferred; change it with --layout)")
    elif not (result.labelled or result.splits):
        say("  layout: none, so no labels or splits; if the paths hold them, pass --layout")
    parts = [f"{result.captioned:,} with a caption"]
    if result.labelled:
        classes = (
            f" in {counted(len(result.classes), 'class', 'classes')}" if result.classes else ""
        )
        parts.append(f"{result.labelled:,} with a label{classes}")
    if result.without_row:
        parts.append(f"{result.without_row:,} without a row in a table")
    if result.views > 1:
        parts.append(f"{result.views} views each")
    stored = f"; stored with them: {listed(result.stored, 16)}" if result.stored else ""
    say(f"  {', '.join(parts)}{stored}")
    if result.classes:
        # A part's classes get their numbers only when the pack is finished.
        say(f"  classes: {named(sorted(result.classes) if result.part else result.classes)}")
    if result.splits:
        lacking = result.unlabelled_splits
        unlabelled = f"; no labels in {named(lacking)}" if lacking and result.labelled else ""
        say(f"  splits: {listed(result.splits)}{unlabelled}")


def _show_changes(result: "EncodeResult") -> None:
    changes = {
        "with a caption, label or field changed or removed": result.updated,
        "renamed, whose image has been moved": result.renamed,
        "kept, whose image is not among the inputs": result.orphaned,
        "dropped, whose image is gone from the inputs": result.dropped,
    }
    for what, count in changes.items():
        if count:
            say(f"  {counted(count, 'stored sample')} {what}")
    if result.prunable_bytes:
        say(f"  old shards stay for readers; --prune frees {decimal(result.prunable_bytes)}")
    if result.freed_bytes:
        say(f"  {decimal(result.freed_bytes)} of replaced shards removed")


def _show_left_out(result: "EncodeResult") -> None:
    if result.left_out:
        options = "--fields or --store-json" if "json" in result.left_out else "--fields"
        say(f"  fields left out: {named(result.left_out, 12)}; store them with {options}")
    if result.unread:
        say(f"  not read: {named(result.unread, 8)}; if it holds annotations, pass --table")
    show_inputs(result.passed_over, result.picture_fields)
    for note in result.notes[:3]:
        say(f"  {note}")
