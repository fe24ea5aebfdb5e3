// The microphone, as 16-bit samples. What is sent is also what is played back, so word times fit it exactly.

import { Problem } from "./server.js";

const RATE = 24000;
const MESSAGES = {
  NotAllowedError: "The microphone is blocked. Allow it in the browser’s settings for this site, then try again.",
  NotFoundError: "No microphone was found.",
};

export class Microphone {
  #stream;
  #context = new AudioContext(); // At the device's rate, since not every browser resamples a microphone.
  #capture;
  #chunks = [];
  #bytes = 0;

  static async open() {
    if (!isSecureContext) {
      throw new Problem("insecure", "Browsers offer the microphone only over HTTPS or on localhost. Files still work.");
    }
    const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
      throw new Problem("microphone", MESSAGES[error.name] ?? "The microphone can’t be opened. It may be in use.");
    });
    const microphone = new Microphone(stream);
    await microphone.#context.audioWorklet.addModule("static/capture.js").catch(() => {
      microphone.close();
      throw new Problem("vanished");
    });
    return microphone;
  }

  constructor(stream) {
    this.#stream = stream;
  }

  get seconds() {
    return this.#bytes / 2 / RATE;
  }

  /** Resolves after the last chunk, which follows `stop` or the loss of the device. */
  record(onChunk) {
    const mono = { channelCount: 1, channelCountMode: "explicit", numberOfOutputs: 0 };
    this.#capture = new AudioWorkletNode(this.#context, "capture", { ...mono, processorOptions: { rate: RATE } });
    const antialias = new BiquadFilterNode(this.#context, { type: "lowpass", frequency: 9000, Q: -3 });
    this.#context.createMediaStreamSource(this.#stream).connect(antialias).connect(this.#capture);
    this.#stream.getTracks()[0].onended = () => this.stop();
    return new Promise((resolve) => {
      this.#capture.port.onmessage = ({ data: { pcm, last } }) => {
        this.#chunks.push(pcm);
        this.#bytes += pcm.byteLength;
        onChunk(pcm);
        if (!last) return;
        this.close();
        resolve();
      };
    });
  }

  stop() {
    this.#capture.port.postMessage("stop");
  }

  close() {
    this.#capture?.port.close();
    for (const track of this.#stream.getTracks()) track.stop();
    if (this.#context.state !== "closed") this.#context.close();
  }

  wav(name) {
    const [pcm, channels, frame, bits] = [1, 1, 2, 16];
    const format = [Uint16Array.of(pcm, channels), Uint32Array.of(RATE, RATE * frame), Uint16Array.of(frame, bits)];
    const header = ["RIFF", Uint32Array.of(36 + this.#bytes), "WAVEfmt ", Uint32Array.of(16), ...format];
    return new File([...header, "data", Uint32Array.of(this.#bytes), ...this.#chunks], name, { type: "audio/wav" });
  }
}
