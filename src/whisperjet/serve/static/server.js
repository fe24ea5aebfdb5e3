// Talking to the server. Addresses are relative, so the page also works under a proxy's prefix.

const FORMATS = ["txt", "srt", "vtt", "json"];
const FIELDS = { stream: true, response_format: "verbose_json", word_timestamps: true, allow_damage: true };
const MESSAGES = {
  invalid_api_key: "The server didn’t accept that API key.",
  rate_limit_exceeded: "The server is busy. Try again shortly.",
  shutting_down: "The server is shutting down. Try again when it is back.",
  vanished: "The connection to the server was lost. Check that it is running, then try again.",
};
const LEADS = { invalid_audio: "This file can’t be read", too_large: "This is more than the server takes" };

/** A failure that is worded for the user. `code` is the API's. */
export class Problem extends Error {
  constructor(code, message = MESSAGES[code]) {
    super(message);
    this.code = code;
  }
}

function problemOf({ code, message }) {
  // The file's name is not sent, so the server calls it "upload".
  const cause = message.replace(/^upload(\.\w+)?: /, "");
  return new Problem(code, MESSAGES[code] ?? `${LEADS[code] ?? "The server couldn’t go on"}: ${cause}.`);
}

function refusal(status, body) {
  try {
    return problemOf(JSON.parse(body).error);
  } catch {
    return new Problem("proxy", `The request was answered with status ${status}, perhaps by a proxy.`);
  }
}

export class Server {
  constructor(key = "") {
    this.key = key;
    this.headers = key ? { Authorization: `Bearer ${key}` } : {};
  }

  async get(path) {
    const reply = await fetch(path, { headers: this.headers }).catch(() => null);
    if (!reply) throw new Problem("vanished");
    if (!reply.ok) throw refusal(reply.status, await reply.text());
    return reply.json();
  }

  /** Resolves to the last event. Unlike fetch, XMLHttpRequest reports an upload's progress. */
  transcribe(file, { language, translate, signal, onUpload, onSegment }) {
    const form = new FormData();
    for (const [name, value] of Object.entries({ language, ...FIELDS })) form.append(name, value);
    for (const format of FORMATS) form.append("downloads[]", format);
    form.append("file", file, `upload${file.name.match(/\.\w+$/)?.[0] ?? ""}`);

    return new Promise((resolve, reject) => {
      const request = new XMLHttpRequest();
      let read = 0;
      const readEvents = () => {
        if (request.status !== 200) return;
        const lines = request.responseText.slice(read).split("\n");
        read = request.responseText.length - lines.pop().length;
        for (const line of lines.filter((line) => line.startsWith("data: {"))) {
          const event = JSON.parse(line.slice("data: ".length));
          if (event.error) reject(problemOf(event.error));
          else if (event.segment) onSegment(event.segment, event.duration);
          else if (event.type === "transcript.text.done") resolve(event);
        }
      };
      request.upload.onprogress = ({ loaded, total }) => onUpload(loaded / total);
      request.onprogress = readEvents;
      request.onloadend = () => {
        readEvents();
        reject(request.status > 200 ? refusal(request.status, request.responseText) : new Problem("vanished"));
      };
      signal.addEventListener("abort", () => {
        reject(signal.reason);
        request.abort();
      });
      request.open("POST", `v1/audio/${translate ? "translations" : "transcriptions"}`);
      for (const header of Object.entries(this.headers)) request.setRequestHeader(...header);
      request.send(form);
    });
  }

  /** Resolves to a `LiveSession` once it is open. */
  async listen(language) {
    const key = this.key.replace(/[^\w]/g, (character) => `%${character.charCodeAt(0).toString(16).padStart(2, "0")}`);
    const address = new URL("v1/realtime?intent=transcription", location.href.replace(/^http/, "ws"));
    const socket = new WebSocket(address, ["realtime", `whisperjet-key.${key}`]);
    const { type } = await new Promise((resolve) => (socket.onopen = socket.onclose = resolve));
    if (type === "open") return new LiveSession(socket, language);
    // A browser hides why a WebSocket was refused, so the other causes are ruled out over HTTP.
    await Promise.all([this.get("health"), this.get("page.json")]);
    throw new Problem("refused", "The server is busy, or a proxy blocks WebSockets. Try again shortly.");
  }
}

class LiveSession {
  #socket;

  constructor(socket, language) {
    this.#socket = socket;
    const audio = { input: { transcription: { language: language || null } } };
    const whisperjet = { partials: true, segments: true, word_timestamps: true, downloads: FORMATS };
    this.#send({ type: "session.update", session: { audio, whisperjet } });
  }

  /** Resolves to the last event. */
  follow({ signal, onSegment, onPartial, onProblem }) {
    return new Promise((resolve, reject) => {
      this.#socket.onmessage = ({ data }) => {
        const event = JSON.parse(data);
        if (event.error) onProblem(problemOf(event.error));
        else if (event.segments) for (const segment of event.segments) onSegment(segment);
        else if (event.type === "whisperjet.partial") onPartial(event.text);
        else if (event.type === "whisperjet.finished") resolve(event);
      };
      this.#socket.onclose = () => reject(new Problem("vanished"));
      signal.addEventListener("abort", () => reject(signal.reason));
    }).finally(() => this.close());
  }

  append(pcm) {
    this.#send({ type: "input_audio_buffer.append", audio: btoa(String.fromCharCode(...new Uint8Array(pcm))) });
  }

  finish() {
    this.#send({ type: "whisperjet.finish" });
  }

  close() {
    this.#socket.close();
  }

  #send(event) {
    if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(event));
  }
}
