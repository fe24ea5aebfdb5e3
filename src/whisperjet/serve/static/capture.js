// An audio worklet: one filtered channel in, and chunks of 16-bit samples at the server's rate out.

const CHUNK_SECONDS = 0.1;

class Capture extends AudioWorkletProcessor {
  constructor({ processorOptions: { rate } }) {
    super();
    this.step = sampleRate / rate;
    this.position = 0; // Of the next sample out, in samples in, counted from `previous`
    this.previous = 0;
    this.chunk = new Int16Array(rate * CHUNK_SECONDS);
    this.filled = 0;
    this.port.onmessage = () => this.flush(true);
  }

  process([[samples = []]]) {
    for (const sample of samples) {
      for (; this.position < 1; this.position += this.step) {
        const value = this.previous + (sample - this.previous) * this.position;
        this.chunk[this.filled++] = Math.round(32767 * Math.max(-1, Math.min(1, value)));
        if (this.filled === this.chunk.length) this.flush(false);
      }
      this.position -= 1;
      this.previous = sample;
    }
    return true;
  }

  flush(last) {
    this.port.postMessage({ pcm: this.chunk.slice(0, this.filled).buffer, last });
    this.filled = 0;
  }
}

registerProcessor("capture", Capture);
