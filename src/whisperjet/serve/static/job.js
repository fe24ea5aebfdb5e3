// The card that shows one job: its state, its text, its audio and its downloads.

import { Transcript, clock, element } from "./transcript.js";

/** The page's elements, by id. */
export const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
export const transcript = new Transcript(ui.transcript, ui.player);

export function warn(message) {
  ui.alert.replaceChildren(...(message ? [element("p", { className: "notice" }, message)] : []));
  if (message) ui.alert.scrollIntoView({ block: "nearest" });
}

function showPlayer(playable) {
  ui.player.hidden = ui.hint.hidden = !playable;
  ui.unplayable.hidden = playable;
}

ui.player.addEventListener("error", () => showPlayer(false));

/** Making one wipes the card. A job that has been replaced must be `discard`ed, and must then show nothing more. */
export class Job {
  running = true;
  saved = false;
  discarded = false;
  recorded = false;
  file; // Its audio, once there is all of it
  #controller = new AbortController();
  #addresses = [];
  #languages = new Set();

  constructor(name, { translate = false, names }) {
    Object.assign(this, { name, translate, names, signal: this.#controller.signal });
    warn();
    transcript.clear();
    ui.player.removeAttribute("src");
    ui.player.load();
    for (const node of [ui.downloads, ui.partial]) node.replaceChildren();
    ui.name.textContent = ui.name.title = name;
    ui.playback.hidden = ui.copy.hidden = true;
    ui.job.hidden = false;
  }

  cancel() {
    this.#controller.abort();
  }

  discard() {
    this.discarded = true;
    this.cancel();
    for (const address of this.#addresses) URL.revokeObjectURL(address);
  }

  /** `status` is announced by screen readers, so what changes often goes in `detail`. */
  show(status, { detail = "", button, fraction } = {}) {
    if (ui.status.textContent !== status) ui.status.textContent = status;
    ui.detail.textContent = detail;
    const focused = document.activeElement;
    for (const each of [ui.stop, ui.cancel, ui.retry]) each.hidden = each !== button;
    if (focused.hidden) [button, ui.copy, ui.choose].find((each) => each && !each.hidden).focus();
    ui.progress.hidden = button !== ui.cancel;
    if (fraction === undefined) ui.progress.removeAttribute("value");
    else ui.progress.value = fraction;
  }

  play(file) {
    this.file = file;
    ui.player.src = this.#address(file);
    ui.playback.hidden = false;
    showPlayer(true);
  }

  /** Audio from the microphone exists nowhere else, so it is offered as a download. */
  keep(recording) {
    this.recorded = true;
    this.play(recording);
    this.offer("wav", recording);
  }

  add(segment) {
    transcript.add(segment, this.translate ? "en" : segment.language);
    this.#languages.add(this.names[segment.language]);
    ui.copy.hidden = false;
  }

  offer(extension, content) {
    const download = `${this.name.replace(/(?<=.)\.\w+$/, "")}.${extension}`;
    const href = this.#address(new Blob([content], { type: "application/octet-stream" }));
    const onclick = () => (this.saved = true);
    ui.downloads.append(element("a", { href, download, onclick, ariaLabel: `Download ${extension}` }, extension));
  }

  finish({ duration, downloads }) {
    this.running = false;
    if (!transcript.text) return this.show("No speech was found", { detail: clock(duration) });
    for (const [format, text] of Object.entries(downloads)) this.offer(format, text);
    const languages = [...this.#languages].join(", ") + (this.translate ? ", translated" : "");
    this.show("Finished", { detail: `${clock(duration)} · ${languages}` });
  }

  fail(error) {
    this.running = false;
    const hopeless = error.code === "invalid_audio" || error.code === "too_large";
    const detail = transcript.text ? "the text is incomplete" : "";
    this.show(this.signal.aborted ? "Cancelled" : "Failed", { detail, button: hopeless ? undefined : ui.retry });
  }

  #address(blob) {
    this.#addresses.push(URL.createObjectURL(blob));
    return this.#addresses.at(-1);
  }
}
