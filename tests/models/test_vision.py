import pickle

import numpy as np
import pytest
from PIL import Image, ImageDraw
from skimage import data

from kcmp_core.config import Lineup
from kcmp_core.errors import ModelError, ModelUnavailableError
from kcmp_core.imaging.geometry import compute_bounding_box, compute_box_iou
from kcmp_core.models import devices
from kcmp_core.models.vision import factory
from kcmp_core.models.vision.base import VisionModel
from kcmp_core.models.vision.detectors import BoxDetector
from kcmp_core.models.vision.embedders import ClipEmbedder, SentenceEmbedder
from kcmp_core.models.vision.segmenters import CheckpointSegmenter, SamSegmenter
from kcmp_core.probes.zero_shot import compute_name_probabilities
from kcmp_core.protocols import MaskPrompt

DETR = "facebook/detr-resnet-50"
DISC = (60, 80, 180, 200)


@pytest.fixture
def attempted_loads(monkeypatch):
    names = []

    def record_load(model):
        names.append(model.name)
        if "llmdet" in model.name:
            raise ModelUnavailableError(model.name)

    monkeypatch.setattr(VisionModel, "load", record_load)
    monkeypatch.setattr(devices, "get_accelerator_gigabytes", lambda device: 0)
    return names


def make_disc_image():
    image = Image.new("RGB", (400, 260), "white")
    ImageDraw.Draw(image).ellipse(DISC, "navy")
    return image


def test_create_toolkit_unavailable_default_reports_and_keeps_fallback(attempted_loads):
    _, names, notices = factory.create_toolkit(Lineup(), None, {})
    assert names["detector"] == DETR and len(notices) == 1 and "stands in" in notices[0]
    attempted_loads.clear()
    assert factory.create_toolkit(Lineup(), None, names)[1:] == (names, notices)
    assert attempted_loads == []


def test_create_toolkit_sam_config_without_weights_falls_back(attempted_loads, monkeypatch):
    def refuse_download(url):
        raise ConnectionError(url)

    monkeypatch.setattr(devices, "get_accelerator_gigabytes", lambda device: 80)
    monkeypatch.setattr(SamSegmenter, "check_loadable", lambda model: None)
    monkeypatch.setattr(factory, "try_to_load_from_cache", lambda name, file: None)
    monkeypatch.setattr(factory, "get_hf_file_metadata", refuse_download)
    assert factory.create_toolkit(Lineup(), None, {})[1]["segmenter"].endswith("tiny")
    monkeypatch.setattr(factory, "get_hf_file_metadata", lambda url: None)
    assert factory.create_toolkit(Lineup(), None, {})[1]["segmenter"].endswith("large")


def test_create_toolkit_named_model_is_not_replaced(attempted_loads):
    lineup = Lineup(detector="own/llmdet", segmenter="sam2.1_hiera_tiny.pt", clip="RN50:openai")
    toolkit, names, notices = factory.create_toolkit(lineup, None, {})
    assert names["detector"] == "own/llmdet" and notices == []
    assert isinstance(toolkit.segmenter, CheckpointSegmenter) and toolkit.embedder.supports_images


def test_sam_segmenter_empty_directory_error_names_it(tmp_path):
    with pytest.raises(ModelError, match=tmp_path.name):
        SamSegmenter(str(tmp_path)).load()


@pytest.mark.models
def test_box_detector_detr_finds_cup():
    detections = BoxDetector(DETR).detect(Image.fromarray(data.coffee()), [])
    assert any(
        d.name == "cup" and compute_box_iou(d.box, (170, 15, 410, 305)) > 0.7 for d in detections
    )


@pytest.mark.models
def test_sam_segmenter_pickled_embedding_segments_disc_from_each_prompt():
    segmenter = SamSegmenter("facebook/sam2.1-hiera-tiny")
    encoded = pickle.loads(pickle.dumps(segmenter.encode(make_disc_image())))
    inside, outside = (120, 140, True), (330, 40, False)
    prompts = [MaskPrompt((inside,)), MaskPrompt(box=DISC), MaskPrompt((inside, outside), DISC)]
    masks = [mask for mask, _ in segmenter.segment(encoded, prompts)]
    assert [mask.shape for mask in masks] == [(260, 400)] * 3
    assert all(
        compute_box_iou(compute_bounding_box(mask), DISC) > 0.9 and not mask[84, 64]
        for mask in masks
    )


@pytest.mark.models
def test_clip_embedder_classifies_cat_and_matches_library_text_vectors():
    import torch

    clip = ClipEmbedder("ViT-B-32-quickgelu:openai")
    images = [Image.fromarray(pixels) for pixels in (data.coffee(), data.chelsea(), data.coffee())]
    coffee, cat, same_coffee = clip.embed_images(images)
    assert np.array_equal(coffee, same_coffee)
    assert np.array_equal(cat, clip.embed_images(images[1:2])[0])
    assert compute_name_probabilities(clip, cat, ["bus", "cat", "dog"])["cat"] > 0.9
    model, _, tokenizer = clip.load()
    texts = ["a red bus on a long and winding road", "a fern"]
    with torch.inference_mode():
        plain = model.encode_text(tokenizer(texts), normalize=True)
    np.testing.assert_allclose(clip.embed_texts(texts), plain.numpy(), atol=1e-5)


@pytest.mark.models
def test_sentence_embedder_related_name_scores_higher():
    embedder = SentenceEmbedder("sentence-transformers/all-MiniLM-L6-v2")
    scene, dog, bus = embedder.embed_texts(["A puppy sleeps on a sofa.", "dog", "bus"])
    assert scene @ dog > scene @ bus + 0.1


@pytest.mark.parametrize("family", ["GroundingDino", "MMGroundingDino"])
def test_box_detector_open_vocabulary_labels_with_whole_names(family, tmp_path):
    import torch
    import transformers as tf

    words = ["[PAD]", *(f"[unused{n}]" for n in range(99)), "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words += ["teddy", "bear", "cup", *(f"w{n}" for n in range(905)), "."]  # BERT's "." is 1012.
    small = {"num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
    config = getattr(tf, f"{family}Config")(
        backbone_config=tf.SwinConfig(
            embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_indices=[2, 3, 4]
        ),
        text_config=tf.BertConfig(vocab_size=len(words), hidden_size=16, **small),
        **{f"{side}coder_layers": 2 for side in ("en", "de")},
        **{f"{side}coder_ffn_dim": 32 for side in ("en", "de")},
        d_model=32,
        num_queries=4,
    )
    torch.manual_seed(0)
    getattr(tf, f"{family}ForObjectDetection")(config).save_pretrained(tmp_path)
    tf.GroundingDinoProcessor(
        tf.GroundingDinoImageProcessor(size={"shortest_edge": 128, "longest_edge": 200}),
        tf.BertTokenizer(vocab={word: n for n, word in enumerate(words)}),
    ).save_pretrained(tmp_path)

    def patch_output(_model, _inputs, output):
        # The tokens are [CLS] cup . teddy bear . [SEP]
        output.logits.fill_(-9)
        output.logits[0, 0, 3:5] = output.logits[0, 1, 1] = 9
        output.pred_boxes[0, :2] = torch.tensor([[0.25, 0.5, 0.5, 1], [0.75, 0.5, 0.5, 1]])

    detector = BoxDetector(str(tmp_path))
    detector.load()[0].register_forward_hook(patch_output)
    detections = detector.detect(make_disc_image(), ["cup", "teddy bear"])
    assert detector.open_vocabulary and detector.detect(make_disc_image(), []) == []
    assert [(d.name, d.box) for d in detections] == [
        ("teddy bear", (0, 0, 200, 260)),
        ("cup", (200, 0, 400, 260)),
    ]


def test_checkpoint_segmenter_renamed_file_raises_model_error(tmp_path):
    (tmp_path / "mine.pt").touch()
    with pytest.raises(ModelError, match="original name"):
        CheckpointSegmenter(str(tmp_path / "mine.pt")).load()


@pytest.mark.models
def test_checkpoint_segmenter_two_images_keep_separate_embeddings(tmp_path):
    import torch

    build = pytest.importorskip("sam2.build_sam", reason="needs the sam2 extra").build_sam2
    torch.manual_seed(0)
    path = tmp_path / "sam2.1_hiera_tiny.pt"
    torch.save(
        {"model": build("configs/sam2.1/sam2.1_hiera_t.yaml", device="cpu").state_dict()}, path
    )
    segmenter = CheckpointSegmenter(str(path))
    first = segmenter.encode(make_disc_image())
    second = segmenter.encode(Image.new("RGB", (50, 70)))
    masks = segmenter.segment(first, [MaskPrompt(((120, 140, True),)), MaskPrompt(box=DISC)])
    masks += segmenter.segment(second, [MaskPrompt(((9, 9, True), (30, 30, False)))])
    assert [mask.shape for mask, _ in masks] == [(260, 400), (260, 400), (70, 50)]
    assert all(mask.dtype == np.bool_ for mask, _ in masks)
