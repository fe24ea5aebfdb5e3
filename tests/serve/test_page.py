"""The web page, in headless Chromium, against a real server."""

import json
import shutil
import urllib.error
import urllib.request
import wave
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import openai
import pytest
from playwright.sync_api import expect, sync_playwright

from whisperjet.audio.decode import read_audio

CLIPS = Path(__file__).parents[1] / "clips"
GARDEN, KITCHEN = CLIPS / "garden.opus", CLIPS / "kitchen.mp3"
KEY = "page/key+12%3="
MARKUP = "<img src=x onerror=alert(1)>"
OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync"]
slow = pytest.mark.slow


def write_wav(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes())
    return path


@pytest.fixture(scope="module")
def long_file(tmp_path_factory):
    return write_wav(tmp_path_factory.mktemp("page") / "long.wav", np.tile(read_audio(GARDEN), 120))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    said = np.concatenate([np.zeros(16000), read_audio(KITCHEN), np.zeros(16000)])
    microphone = write_wav(tmp_path_factory.mktemp("page") / "microphone.wav", said)
    flags = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={microphone}%noloop"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE + flags)


@pytest.fixture
def visit(browser):
    """Opens a page. Nothing may leave its origin or show the key, and only `failures` may reach the console."""

    def open_page(server, failures=(), permissions=("microphone", "clipboard-read", "clipboard-write"), **options):
        page = stack.enter_context(browser.new_context(permissions=permissions, **options)).new_page()
        addresses, errors = [], []
        page.on("request", lambda request: addresses.append(request.url))
        page.on("websocket", lambda socket: addresses.append(socket.url.replace("ws", "http", 1)))
        page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        stack.callback(check, server, addresses, errors, failures)
        page.goto(server.url)
        if not server.key:
            expect(page.locator("#start")).to_be_visible()
        return page

    def check(server, addresses, errors, failures):
        assert [url for url in addresses if not url.removeprefix("blob:").startswith(f"{server.url}/")] == []
        assert [url for url in addresses if KEY in url] == []
        assert [error for error in errors if not any(failure in error for failure in failures)] == []

    with ExitStack() as stack:
        yield open_page


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def choose(page, file, status="Finished"):
    page.locator("#file").set_input_files(file)
    if status:
        expect(page.get_by_role("status")).to_have_text(status)


def drop(page, *paths):
    """As the desktop does it, and outside the drop zone."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 5, "y": 5, "data": data})


def named(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def download(page, extension):
    with page.expect_download() as started:
        page.get_by_role("link", name=f"Download {extension}").click()
    return started.value.suggested_filename, Path(started.value.path()).read_bytes()


def shown(page):
    return "".join(page.locator(".line p").all_text_contents()).strip()


def expect_alert(page, text):
    expect(page.get_by_role("alert")).to_contain_text(text)


def hear(page, word):
    """Clicks a word, and returns where the player went and the words that were then highlighted, to the end."""
    page.evaluate("""() => {
        const player = document.querySelector("audio"), lit = [];
        new MutationObserver((changes) => lit.push(...changes.map((change) => change.target)
            .filter((node) => node.ariaCurrent).map((node) => node.textContent))
        ).observe(document.body, {subtree: true, attributeFilter: ["aria-current"]});
        player.onended = () => window.done([player.played.start(0), lit]);
        window.heard = new Promise((resolve) => window.done = resolve);
    }""")
    page.locator(".word", has_text=word).click()
    return page.evaluate("window.heard")


def answer_with(page, lines):
    """Stands in for the model, to give text that it can't be made to say. A line is a language and its words."""
    events, time = [], 0
    for language, texts in lines:
        words = [{"word": text, "start": (time + n) * 0.3, "end": (time + n + 1) * 0.3} for n, text in enumerate(texts)]
        time += len(words)
        segment = {"text": "".join(texts), "language": language, "start": words[0]["start"], "end": words[-1]["end"]}
        events.append({"type": "transcript.text.delta", "segment": segment | {"words": words}})
    events.append({"type": "transcript.text.done", "duration": time * 0.3, "downloads": {"txt": ""}})
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route("**/v1/audio/*", lambda route: route.fulfill(body=body, content_type="text/event-stream"))


def test_the_page_is_served_under_a_strict_policy(server):
    with urllib.request.urlopen(server.url) as reply:
        policy = reply.headers["Content-Security-Policy"]
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    with urllib.request.urlopen(f"{server.url}/static/page.js") as reply:
        assert reply.headers.get_content_type() == "text/javascript"
    with pytest.raises(urllib.error.HTTPError, match="404"):
        urllib.request.urlopen(f"{server.url}/static/page.py")


@slow
def test_a_file_is_shown_heard_copied_and_downloaded(visit, server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        extra = {"word_timestamps": True, "downloads": ["txt", "srt", "vtt", "json"]}
        api = client.audio.transcriptions.create(
            model="whisper-1", file=GARDEN, response_format="verbose_json", extra_body=extra
        )
    page = visit(server)
    expect(page.locator("#unlock")).to_be_hidden()
    drop(page, GARDEN)
    expect(page.get_by_role("status")).to_have_text("Finished")
    assert shown(page) == api.text
    for format in ("txt", "srt", "vtt"):
        assert download(page, format) == (f"garden.{format}", api.downloads[format].encode())
    assert json.loads(download(page, "json")[1])["text"] == api.text
    press(page, "Copy text")
    expect(page.locator("#copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == api.text
    start, lit = hear(page, "books")
    assert start == pytest.approx(next(word.start for word in api.words if word.word == "books"), abs=0.01)
    assert (lit[0], lit[-1]) == ("books", "fire.")


@slow
def test_the_keyboard_reaches_and_plays_words(visit, server):
    page = visit(server)
    choose(page, KITCHEN)
    page.get_by_role("link", name="Download json").focus()
    for key in ("Tab", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator(":focus")).to_have_text("put")
    page.keyboard.press("Enter")
    expect(page.locator("audio")).to_have_js_property("paused", False)
    page.keyboard.press("Space")
    expect(page.locator("audio")).to_have_js_property("paused", True)
    page.keyboard.press("Tab")
    expect(page.locator("audio")).to_be_focused()


@slow
def test_language_and_translation_reach_the_server(visit, server):
    page = visit(server)
    expect(page.get_by_label("Language")).to_have_value("")
    page.get_by_label("Language").select_option(label="German")
    page.get_by_label("Translate").check()
    with page.expect_request("**/v1/audio/translations"):
        choose(page, KITCHEN)
    expect(page.locator("#detail")).to_contain_text("German, translated")
    expect(page.locator(".line p").first).to_have_attribute("lang", "en")


@slow
def test_cancel_frees_the_server_and_jobs_never_mix(visit, server, long_file):
    page, cancelled = visit(server), server.metric("requests_total", outcome="cancelled")
    choose(page, long_file, "Transcribing")
    expect(page.locator(".word").first).to_be_visible()
    assert 0 < page.get_by_role("progressbar").evaluate("bar => bar.value") < 1
    press(page, "Cancel")
    expect(page.get_by_role("status")).to_have_text("Cancelled")
    server.wait_for(lambda: server.metric("requests_active") == 0)
    assert "garden" in shown(page)

    press(page, "Try again")
    press(page, "Replace it")
    expect(page.get_by_role("status")).to_have_text("Transcribing")
    choose(page, KITCHEN, status=None)
    press(page, "Replace it")
    expect(page.get_by_role("status")).to_have_text("Finished")
    server.wait_for(lambda: server.metric("requests_total", outcome="cancelled") == cancelled + 2)
    assert "kitchen table" in shown(page) and "garden" not in shown(page)


@slow
def test_a_transcript_survives_strays(visit, server, tmp_path):
    page = visit(server, permissions=())
    choose(page, KITCHEN)
    text = shown(page)
    drop(page, GARDEN)
    with page.expect_console_message(lambda message: message.text == "closed"):
        page.locator("dialog").evaluate("dialog => dialog.addEventListener('close', () => console.log('closed'))")
        press(page, "Keep it")
    drop(page, GARDEN, KITCHEN)
    expect_alert(page, "one file at a time")
    drop(page, tmp_path)
    expect_alert(page, "may be a folder")
    press(page, "Use the microphone")
    press(page, "Replace it")
    expect_alert(page, "The microphone is blocked")
    page.evaluate("Object.defineProperty(window, 'isSecureContext', {value: false})")
    press(page, "Use the microphone")
    press(page, "Replace it")
    expect_alert(page, "only over HTTPS or on localhost")
    assert shown(page) == text == download(page, "txt")[1].decode().strip()


@slow
def test_bad_files_are_explained(visit, server, tmp_path):
    page = visit(server, failures=["status of 400"])
    choose(page, named("notes.mp3", b"These are not sounds. " * 100), "Failed")
    expect_alert(page, "be read: this is not audio")
    choose(page, write_wav(tmp_path / "silent.wav", np.zeros(32000)), "No speech was found")
    expect(page.get_by_role("alert")).to_be_empty()
    whole = write_wav(tmp_path / "whole.wav", read_audio(GARDEN)).read_bytes()
    choose(page, named("cut.wav", whole[: len(whole) // 2]))
    expect_alert(page, "Some audio is missing")
    assert "garden" in shown(page)


@slow
def test_a_format_that_the_browser_cannot_play_is_still_transcribed(visit, server):
    samples = (np.clip(read_audio(KITCHEN), -1, 1) * 32767).astype(">i2").tobytes()
    sun_header = b".snd" + np.array([24, len(samples), 3, 16000, 1], ">u4").tobytes()
    page = visit(server)
    choose(page, named("kitchen.au", sun_header + samples))
    page.locator(".word", has_text="kitchen").click()
    expect(page.locator("#unplayable")).to_be_visible()


@slow
def test_text_stays_text_in_any_script_on_a_narrow_screen(visit, server):
    page = visit(server, viewport={"width": 320, "height": 640})
    lines = [("en", [MARKUP, " " + "long" * 40]), ("ar", [" Python", " لغة", " برمجة", " سهلة."])]
    answer_with(page, [*lines, ("ja", ["今日", "は", "晴れ", "です。"])])
    choose(page, named(f"{MARKUP * 3}.mp3", KITCHEN.read_bytes()))
    expect(page.locator("#name")).to_have_text(f"{MARKUP * 3}.mp3")
    assert page.locator("main img").count() == 0
    markup, arabic, japanese = page.locator(".line p").all()
    assert markup.text_content().startswith(MARKUP) and japanese.text_content() == "今日は晴れです。"
    first, second = (word.bounding_box()["x"] for word in arabic.locator(".word").all()[:2])
    assert first > second
    assert page.evaluate("document.documentElement.scrollWidth") == 320


@slow
def test_only_what_is_on_screen_of_an_hour_is_laid_out(visit, server):
    page = visit(server)
    answer_with(page, [("en", [f" word{line}"] * 12) for line in range(1000)])
    choose(page, KITCHEN)
    drawn = "words => words.filter(word => word.checkVisibility({contentVisibilityAuto: true})).length"
    assert page.locator(".word").count() == 12_000
    assert page.locator(".word").evaluate_all(drawn) < 1200
    page.get_by_role("button", name="Play from 0:00").press("End")
    expect(page.locator(":focus")).to_have_text("59:56")
    expect(page.locator(":focus")).to_be_in_viewport()


@slow
def test_the_microphone_gives_text_playback_and_subtitles(visit, server):
    page = visit(server)
    press(page, "Use the microphone")
    expect(page.locator("#partial")).not_to_be_empty()
    expect(page.locator("#transcript")).to_contain_text("leave")
    page.get_by_role("button", name="Stop recording").dblclick()
    expect(page.get_by_role("status")).to_have_text("Finished")
    server.wait_for(lambda: server.metric("requests_active") == 0)
    assert "kitchen table" in shown(page)
    assert b"-->" in download(page, "srt")[1]
    start, lit = hear(page, "table")
    assert lit[0] == "table"

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        recording = client.audio.transcriptions.create(
            model="whisper-1",
            file=download(page, "wav"),
            response_format="verbose_json",
            timestamp_granularities=["word"],
        )
    assert start == pytest.approx(next(word.start for word in recording.words if word.word == "table"), abs=0.25)


@slow
def test_a_guarded_server_that_is_busy_and_then_vanishes(visit, start_server, long_file):
    server = start_server("--max-upload", 1, "--max-streams", 1, "--language", "en", key=KEY)
    failures = ["status of 401", "WebSocket connection", "ERR_CONNECTION_REFUSED"]
    page, other = visit(server, failures), visit(server, failures)
    expect(page.locator("#start")).to_be_hidden()
    page.get_by_label("API key").fill("wrong")
    press(page, "Continue")
    expect_alert(page, "accept that API key")
    for each in (page, other):
        each.get_by_label("API key").fill(f"{KEY} ")
        press(each, "Continue")
        expect(each.get_by_label("Language")).to_have_value("en")
    choose(page, long_file, status=None)
    expect_alert(page, "the server takes 1 MB")
    choose(page, KITCHEN)

    press(other, "Use the microphone")
    expect(other.locator("#transcript")).to_contain_text("kitchen")
    press(page, "Use the microphone")
    press(page, "Replace it")
    expect_alert(page, "The server is busy")

    server.process.kill()
    expect_alert(other, "connection to the server was lost")
    assert "kitchen" in shown(other) and len(read_audio(download(other, "wav")[1])) > 3 * 16000
    choose(page, GARDEN, status=None)
    press(page, "Replace it")
    expect_alert(page, "connection to the server was lost")
