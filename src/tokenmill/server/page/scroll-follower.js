// Keeps the end of growing content in view, until the reader scrolls up.

const SLACK_PX = 4;

export class ScrollFollower {
  #viewport;
  #following = true;
  #lastTop = 0;

  constructor(viewport, content) {
    this.#viewport = viewport;
    viewport.addEventListener("scroll", () => this.#notePosition());
    const observer = new ResizeObserver(() => {
      // The reader may have scrolled in this very frame, before the event for it.
      this.#notePosition();
      if (this.#following) this.follow();
    });
    observer.observe(viewport);
    observer.observe(content);
  }

  follow() {
    this.#following = true;
    this.#viewport.scrollTop = this.#viewport.scrollHeight;
    this.#lastTop = this.#viewport.scrollTop;
  }

  #notePosition() {
    const { scrollTop, scrollHeight, clientHeight } = this.#viewport;
    // Growth also moves the end out of view, so only a move upward counts as leaving.
    if (scrollHeight - scrollTop - clientHeight <= SLACK_PX) this.#following = true;
    else if (scrollTop < this.#lastTop) this.#following = false;
    this.#lastTop = scrollTop;
  }
}
