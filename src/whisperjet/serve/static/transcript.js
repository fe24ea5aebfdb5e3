// The transcript on the page, and its tie to the player. Text only ever enters the page as text nodes.

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function clock(seconds) {
  const whole = Math.floor(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  const pad = (number) => String(number).padStart(2, "0");
  return `${hours ? `${hours}:${pad(minutes)}` : minutes}:${pad(whole % 60)}`;
}

/** By most of its letters. `dir="auto"` goes by the first, which may belong to a foreign name. */
function directionOf(text) {
  const count = (pattern) => text.match(pattern)?.length ?? 0;
  return 2 * count(/[\p{Script=Arabic}\p{Script=Hebrew}]/gu) > count(/\p{Letter}/gu) ? "rtl" : "ltr";
}

export function onScreen(node) {
  const { top, bottom } = node.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

/** Lines have guessed heights until they are near the screen, so a long jump takes a few frames to settle. */
function reveal(node, frames = 12) {
  if (node !== document.activeElement) return;
  node.scrollIntoView({ block: "nearest" });
  if (frames) requestAnimationFrame(() => reveal(node, frames - 1));
}

export class Transcript {
  #root;
  #player;
  #texts = [];
  #words = []; // { node, start, end }, in order of time
  #places = new WeakMap(); // From a word's node, or a line's button, to an index of #words
  #current; // The node of the word being played
  #stop; // The transcript is one tab stop, which the arrow keys move.
  #frame;

  constructor(root, player) {
    this.#root = root;
    this.#player = player;
    root.addEventListener("click", ({ target }) => {
      if (target.matches("button") || getSelection().isCollapsed) this.#play(target);
    });
    root.addEventListener("keydown", (event) => this.#press(event));
    for (const type of ["play", "timeupdate"]) player.addEventListener(type, () => this.#highlight());
  }

  get text() {
    return this.#texts.join("").trim();
  }

  clear() {
    this.#root.replaceChildren();
    [this.#texts, this.#words, this.#current, this.#stop] = [[], [], undefined, undefined];
  }

  add(segment, language) {
    const stamp = clock(segment.start);
    const time = element("button", { tabIndex: -1, ariaLabel: `Play from ${stamp}` }, stamp);
    const prose = element("p", { lang: language, dir: directionOf(segment.text) });
    this.#places.set(time, this.#words.length);
    // A word's text is `word` in OpenAI's replies, and `text` in live segments.
    for (const { word, text = word, start, end } of segment.words?.length ? segment.words : [segment]) {
      const node = element("span", { className: "word" }, text.trimStart());
      prose.append(text.match(/^\s*/)[0], node);
      this.#places.set(node, this.#words.push({ node, start, end }) - 1);
    }
    this.#texts.push(segment.text);
    this.#root.append(element("div", { className: "line" }, time, prose));
    if (!this.#stop) this.#moveStop(time);
  }

  #moveStop(node) {
    if (this.#stop?.matches("button")) this.#stop.tabIndex = -1;
    else this.#stop?.removeAttribute("tabindex");
    this.#stop = node;
    node.tabIndex = 0;
  }

  #press(event) {
    const { target, key } = event;
    if (!this.#places.has(target) || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    const [line, place] = [target.closest(".line"), this.#places.get(target)];
    const onWord = target.matches(".word");
    const [before, after] = [this.#words[place - 1]?.node, this.#words[onWord ? place + 1 : place]?.node];
    const rtl = line.lastChild.dir === "rtl";
    const moves = {
      ArrowLeft: rtl ? after : before,
      ArrowRight: rtl ? before : after,
      ArrowUp: line.previousSibling?.firstChild,
      ArrowDown: line.nextSibling?.firstChild,
      Home: this.#root.firstChild.firstChild,
      End: this.#root.lastChild.firstChild,
    };
    if (moves[key]) {
      this.#moveStop(moves[key]);
      moves[key].focus({ preventScroll: true });
      reveal(moves[key]);
    } else if (key === " " && !this.#player.paused) this.#player.pause();
    else if (key === " " || key === "Enter") this.#play(target);
    else return;
    event.preventDefault();
  }

  #play(node) {
    if (!this.#places.has(node) || !this.#player.src) return;
    this.#moveStop(node);
    this.#player.currentTime = this.#words[this.#places.get(node)].start;
    this.#player.play().catch(() => {}); // The player's error event reports a file that can't be played.
  }

  #highlight() {
    cancelAnimationFrame(this.#frame);
    if (!this.#player.paused) this.#frame = requestAnimationFrame(() => this.#highlight());
    const [previous, node] = [this.#current, this.#wordAt(this.#player.currentTime)];
    if (node === previous) return;
    previous?.removeAttribute("aria-current");
    node?.setAttribute("aria-current", "true");
    // The page follows the speech, unless the reader has scrolled away from it.
    if (node && onScreen((previous ?? node).closest(".line"))) node.scrollIntoView({ block: "nearest" });
    this.#current = node;
  }

  #wordAt(seconds) {
    const [seekError, linger] = [0.005, 0.5];
    let [low, high] = [0, this.#words.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.#words[middle].start <= seconds + seekError) low = middle + 1;
      else high = middle;
    }
    const word = this.#words[low - 1];
    return word && seconds < word.end + linger ? word.node : undefined;
  }
}
