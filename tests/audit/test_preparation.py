import pytest

from kcmp_core.errors import RunStoppedError
from kcmp_core.probes.helpers.ranking import DESCRIBE_PROMPT
from kcmp_core.types.photo import View
from tests.fakes import FakeChat, FakeHelper, create_filled_audit, guess_reply, make_fake_toolkit


class DescribingHelper(FakeHelper):
    """Describes each photo by its view's key, and gives those in `empty_keys` no description."""

    def __init__(self):
        super().__init__()
        self.batch_sizes, self.empty_keys, self.answer = [], set(), self.describe_photo

    def describe_photo(self, request):
        if request.prompt != DESCRIBE_PROMPT:
            return guess_reply(request)
        return "" if request.picture.key in self.empty_keys else f"Table {request.picture.key}."

    def ask(self, requests):
        requests = list(requests)
        if size := sum(request.prompt == DESCRIBE_PROMPT for request in requests):
            self.batch_sizes.append(size)
        return super().ask(requests)


@pytest.mark.parametrize("signals", [["probes"], ["detail_recall"]])
def test_prepare_local_helper_describes_unprepared_photos_in_batches(tmp_path, signals):
    helper = DescribingHelper()
    toolkit = make_fake_toolkit(helper)
    with create_filled_audit(tmp_path, 6, 5, toolkit=toolkit, signals=signals) as audit:
        audit.prepare(audit.photos.ids()[:1])
        audit.run(FakeChat(guess_reply))
        assert helper.batch_sizes == [1, 8, 2]
        descriptions = {record.photo.id: record.scene.description for record in audit.records()}
        assert descriptions == {i: f"Table {View(i).key}." for i in audit.photos.ids()}


def test_prepare_one_empty_description_fails_only_its_photo(tmp_path):
    helper = DescribingHelper()
    with create_filled_audit(tmp_path, toolkit=make_fake_toolkit(helper)) as audit:
        photo_id = audit.photos.ids()[1]
        helper.empty_keys.add(View(photo_id).key)
        assert list(audit.prepare()) == [photo_id]


def test_prepare_stop_during_descriptions_prepares_no_photo_and_resumes(tmp_path):
    helper = DescribingHelper()
    with create_filled_audit(tmp_path, toolkit=make_fake_toolkit(helper)) as audit:

        def stop_and_describe(request):
            audit.stop()
            return helper.describe_photo(request)

        helper.answer = stop_and_describe
        with pytest.raises(RunStoppedError):
            audit.prepare()
        assert not any(record.scene for record in audit.records())
        helper.answer = helper.describe_photo
        assert audit.prepare() == {}
        assert all(record.scene for record in audit.records())


def test_run_caption_signal_alone_embeds_photos_in_one_batch(tmp_path):
    batch_sizes = []

    def embed_images(images):
        batch_sizes.append(len(images))
        return [image.getpixel((0, 0)) for image in images]

    toolkit = make_fake_toolkit()
    toolkit.embedder.supports_images, toolkit.embedder.embed_images = True, embed_images
    options = {"captions": True, "toolkit": toolkit, "signals": ["caption_recall"]}
    with create_filled_audit(tmp_path, 3, 3, **options) as audit:
        audit.run(FakeChat(guess_reply))
        assert batch_sizes == [6]
        for record in audit.records():
            assert record.scene.embedding == audit.photos.picture(record.photo.id).getpixel((0, 0))
