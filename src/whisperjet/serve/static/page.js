// What the user can do: give a key, start a job from a file or the microphone, and end it.

import { Job, transcript, ui, warn } from "./job.js";
import { Microphone } from "./microphone.js";
import { Problem, Server } from "./server.js";
import { clock, onScreen } from "./transcript.js";

let server, abilities, job;
let starting = false;

function report(error) {
  if (!(error instanceof Problem)) reportError(error);
  warn(error.message);
  if (error.code === "invalid_api_key") askForKey();
}

function askForKey() {
  ui.start.hidden = true;
  ui.unlock.hidden = false;
  ui.key.select();
  ui.key.focus();
}

async function connect(key) {
  server = new Server(key);
  abilities = await server.get("page.json");
  const languages = Object.entries(abilities.languages).sort((a, b) => a[1].localeCompare(b[1]));
  // Where the server has a language of its own, a request that names none gets that one.
  if (!abilities.language) languages.unshift(["", "Detect automatically"]);
  ui.language.replaceChildren(...languages.map(([code, name]) => new Option(name, code)));
  ui.language.value = abilities.language ?? "";
  ui.model.textContent = `Model: ${abilities.model}`;
  ui.translation.hidden = !abilities.translates;
  ui.key.value = "";
  ui.unlock.hidden = true;
  ui.start.hidden = false;
  warn();
}

async function mayReplace() {
  if (!job?.running && !transcript.text && !ui.downloads.hasChildNodes()) return true;
  ui.replace.returnValue = "";
  ui.replace.showModal();
  await new Promise((resolve) => (ui.replace.onclose = resolve));
  return ui.replace.returnValue === "replace";
}

/** `prepare` may fail or decline, and the last job is touched only once it has given a function to run. */
async function start(prepare) {
  if (starting || ui.start.hidden) return;
  starting = true;
  const run = await prepare().catch(report);
  starting = false;
  await run?.();
}

function begin(name, translate) {
  job?.discard();
  return (job = new Job(name, { translate, names: abilities.languages }));
}

function fail(failed, error) {
  if (failed.discarded) return;
  failed.fail(error);
  if (!failed.signal.aborted) report(error);
}

async function prepareFile(files) {
  const [file] = files;
  if (files.length > 1) throw new Problem("files", "Give one file at a time.");
  if (file.size > abilities.upload_bytes) {
    const megabytes = (bytes) => `${(bytes / 1e6).toLocaleString("en", { maximumSignificantDigits: 4 })} MB`;
    const sizes = `it has ${megabytes(file.size)}, and the server takes ${megabytes(abilities.upload_bytes)}`;
    throw new Problem("too_large", `This file is too large: ${sizes}.`);
  }
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Problem("unreadable", "This can’t be opened. It may be a folder, or a file that has moved.");
  });
  if (await mayReplace()) return () => transcribeFile(file, file === job?.file && job.recorded);
}

async function transcribeFile(file, recorded) {
  const mine = begin(file.name, abilities.translates && ui.translate.checked);
  const show = (status, detail, fraction) => mine.show(status, { detail, fraction, button: ui.cancel });
  const onUpload = (sent) => (sent < 1 ? show("Uploading", `${Math.floor(100 * sent)}%`, sent) : show("Transcribing"));
  const onSegment = (segment, duration) => {
    mine.add(segment);
    if (duration) show("Transcribing", `${clock(segment.end)} of ${clock(duration)}`, segment.end / duration);
    else show("Transcribing", clock(segment.end));
  };
  if (recorded) mine.keep(file);
  else mine.play(file);
  show("Uploading");
  try {
    const { translate, signal } = mine;
    const last = await server.transcribe(file, { language: ui.language.value, translate, signal, onUpload, onSegment });
    mine.finish(last);
    if (last.damage) warn(`Some audio is missing from this transcript: ${last.damage}.`);
  } catch (error) {
    fail(mine, error);
  }
}

async function prepareMicrophone() {
  if (!(await mayReplace())) return;
  const microphone = await Microphone.open();
  try {
    const session = await server.listen(ui.language.value);
    return () => transcribeLive(microphone, session);
  } catch (error) {
    microphone.close();
    throw error;
  }
}

async function transcribeLive(microphone, session) {
  const mine = begin("Recording");
  const show = (status, button) => mine.show(status, { detail: clock(microphone.seconds), button });
  const following = (change) => (value) => {
    const atEnd = onScreen(ui.end);
    change(value);
    if (atEnd) ui.end.scrollIntoView({ block: "nearest" });
  };
  let stopped = false;
  ui.stop.onclick = () => microphone.stop();
  show("Listening", ui.stop);
  ui.stop.focus();
  microphone
    .record((pcm) => {
      session.append(pcm);
      show("Listening", ui.stop);
    })
    .then(() => {
      stopped = true;
      session.finish();
      show("Finishing", ui.cancel);
    });
  try {
    const last = await session.follow({
      signal: mine.signal,
      onSegment: following((segment) => mine.add(segment)),
      onPartial: following((text) => (ui.partial.textContent = text)),
      onProblem: (problem) => {
        report(problem);
        microphone.stop();
      },
    });
    mine.finish(last);
    if (!stopped) warn("The server is shutting down, so the recording has ended.");
  } catch (error) {
    fail(mine, error);
  }
  microphone.close();
  if (mine.discarded) return;
  ui.partial.replaceChildren();
  mine.keep(microphone.wav("Recording.wav"));
}

async function copy() {
  try {
    await navigator.clipboard.writeText(transcript.text);
  } catch {
    getSelection().selectAllChildren(ui.transcript);
    return warn("This browser won’t let the page copy. The text is selected, for you to copy yourself.");
  }
  job.saved = !job.running;
  ui.copy.textContent = "Copied";
  setTimeout(() => (ui.copy.textContent = "Copy text"), 1500);
}

function startFiles(list) {
  const files = [...list];
  if (files.length) start(() => prepareFile(files));
}

ui.unlock.onsubmit = (event) => {
  event.preventDefault();
  connect(ui.key.value.trim()).then(() => ui.choose.focus(), report);
};
ui.choose.onclick = () => ui.file.click();
ui.file.onchange = () => {
  startFiles(ui.file.files);
  ui.file.value = ""; // So that the same file can be chosen again
};
ui.record.onclick = () => start(prepareMicrophone);
ui.cancel.onclick = ({ detail: clicks }) => clicks < 2 && job.cancel(); // It takes the place of Stop, mid double click.
ui.retry.onclick = ({ detail: clicks }) => clicks < 2 && startFiles([job.file]);
ui.copy.onclick = copy;

// The whole window takes drops, or the browser would leave the page for whatever missed the zone.
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover" && event.dataTransfer.types.includes("Files"));
    if (type === "drop") startFiles(event.dataTransfer.files);
  });
}
addEventListener("beforeunload", (event) => {
  if (job?.running || (transcript.text && !job.saved)) event.preventDefault();
});

if (document.body.dataset.access === "key") askForKey();
else connect().catch(report);
