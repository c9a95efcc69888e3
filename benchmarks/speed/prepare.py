"""Preparing probes locally, against the paper's procedure with one plain call per step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from io import BytesIO
from itertools import batched, islice
from pathlib import Path
from typing import Annotated

import typer
from PIL import Image

from kcmp_core.config import Lineup, Settings
from kcmp_core.errors import InputError
from kcmp_core.imaging.views import build_object_views, crop_to_square, render_view
from kcmp_core.ingest.pipeline import IngestedPhoto, read_photos
from kcmp_core.lexicon.colors import COLORS
from kcmp_core.models.devices import get_default_helper, resolve_device
from kcmp_core.models.local.model import LocalModel
from kcmp_core.models.vision.factory import create_toolkit
from kcmp_core.probes.builder import build_probes
from kcmp_core.probes.detection import DESCRIPTIONS_PER_BATCH, describe_scenes, find_objects
from kcmp_core.probes.helpers.base import RationalityQuery, generate_texts
from kcmp_core.probes.helpers.ranking import DESCRIBE_PROMPT, LABEL_PROMPT, build_rationality_prompt
from kcmp_core.protocols import Toolkit
from kcmp_core.types.generation import LazyImage, Request, Sampling
from kcmp_core.utils.hashing import hash_json

from .prepare_random_weights import measure_random_models
from .workload import time_call

_ALTERNATIVES_PROMPT = "Name {count} objects that could plausibly fill the masked region."


def run_benchmark(
    photos: Annotated[Path | None, typer.Option(help="A directory of photos.")] = None,
    count: Annotated[int, typer.Option(min=1, help="How many of them to prepare.")] = 4,
    random_weights: Annotated[
        bool, typer.Option(help="In place of --photos: time a GPU's models, with no download.")
    ] = False,
) -> dict[str, object]:
    """Preparing probes, against the paper's procedure on the same models and the same objects."""
    if random_weights == (photos is not None):
        raise typer.BadParameter("Give exactly one of --photos and --random-weights.")
    if photos is None:
        prepare_photos = partial(_run_kcmp_pipeline, settings=Settings())
        return measure_random_models(prepare_photos, count, resolve_device("cuda"))
    ingested = (
        item for item in read_photos([photos], "suspect") if isinstance(item, IngestedPhoto)
    )
    images = {i.photo.id: Image.open(BytesIO(i.jpeg)) for i in islice(ingested, count + 1)}
    if len(images) < 2:
        raise InputError(f"{photos} holds fewer than two photos. One is needed to warm up.")
    name, settings = get_default_helper().removeprefix("hf:"), Settings()
    toolkit, model_names, _ = create_toolkit(Lineup(), LocalModel(name, dtype="support"), {})
    plain_helper = LocalModel(name, dtype="support", fast=False)
    plain_helper.load()
    plain_toolkit = replace(toolkit, helper=plain_helper)
    _run_kcmp_pipeline(dict([images.popitem()]), toolkit, settings)

    pipelines: dict[tuple[str, str], Callable[[], int]] = {
        ("ours", "kept_probes"): partial(_run_kcmp_pipeline, images, toolkit, settings),
        ("paper", "paper_calls"): lambda: sum(
            _run_paper_pipeline(*item, plain_toolkit, settings) for item in images.items()
        ),
        ("floor", "floor_passes"): lambda: sum(
            _run_single_passes(image, toolkit) for image in images.values()
        ),
    }
    seconds, totals = {}, {}
    for (method, counter), function in pipelines.items():
        seconds[method], totals[counter] = time_call(function)
    return {
        "speedup": round(seconds["paper"] / seconds["ours"], 2),
        "times_the_floor": round(seconds["ours"] / seconds["floor"], 2),
        "seconds_per_photo": {method: round(s / len(images), 2) for method, s in seconds.items()},
        "photos": len(images),
        **totals,
        "models": {"helper": name, **model_names},
    }


def _run_kcmp_pipeline(
    images: Mapping[str, Image.Image], toolkit: Toolkit, settings: Settings
) -> int:
    kept_count = 0
    for batch in batched(images.items(), DESCRIPTIONS_PER_BATCH):
        descriptions = describe_scenes(dict(batch), toolkit)
        for photo_id, image in batch:
            found = find_objects(photo_id, image, toolkit, settings, descriptions[photo_id])
            kept_count += sum(p.kept for p in build_probes(image, *found, toolkit, settings))
    return kept_count


def _run_paper_pipeline(
    photo_id: str, image: Image.Image, toolkit: Toolkit, settings: Settings
) -> int:
    """Follow the paper's sections 3.3 and 3.4. In its favor, each confounder is judged once."""
    calls, count = 1, settings.confounders

    def query_helper(prompt: str, input_image: Image.Image | None, tokens: int) -> str:
        nonlocal calls
        calls += 1
        lazy_image = (
            LazyImage(hash_json(photo_id, calls), lambda: input_image) if input_image else None
        )
        return generate_texts(toolkit.helper, [Request(prompt, lazy_image, Sampling(tokens))])[0]

    scene, objects = find_objects(photo_id, image, toolkit, settings)
    for obj in objects:
        crop, masked = (
            crop_to_square(image, obj.box),
            render_view(image, build_object_views(obj)["shape"]),
        )
        name = query_helper(LABEL_PROMPT, crop, 8)
        suggestions = query_helper(
            _ALTERNATIVES_PROMPT.format(count=count), masked, 8 * count
        ).split(",")
        query_helper("What are this object's primary colors?", crop, 8)
        query_helper(f"Name {count} other colors that a {name} could have.", None, 4 * count)
        context = query_helper(DESCRIBE_PROMPT, masked, 40)
        # A small helper may list too few; the cost of judging does not depend on the word.
        alternatives: Sequence[str] = (suggestions * count)[:count]
        for query in (
            RationalityQuery("shape", context, name, tuple(alternatives)),
            RationalityQuery("color", context, name, COLORS[:count]),
        ):
            for option in query.options:
                query_helper(build_rationality_prompt(query, option), None, 2)
        if toolkit.embedder.supports_images:
            toolkit.embedder.embed_images([crop])
        toolkit.embedder.embed_texts([scene.description])
    return calls


def _run_single_passes(image: Image.Image, toolkit: Toolkit) -> int:
    """Run each vision model once on `image`, and return the number of passes."""
    toolkit.detector.detect(image, ["person"])
    toolkit.segmenter.encode(image)
    uncached = LazyImage(hash_json("floor", id(image)), lambda: image)
    generate_texts(toolkit.helper, [Request(DESCRIBE_PROMPT, uncached, Sampling(1))])
    if toolkit.embedder.supports_images:
        toolkit.embedder.embed_images([image])
    return 3 + toolkit.embedder.supports_images
