// A line chart of the last few minutes.

import { el, show, svg } from "./dom.js";

const SPAN_MS = 120_000;
/** Points further apart than this are not joined: nothing is known of the time between. */
const GAP_MS = 5000;
const [HEIGHT, TOP, BOTTOM, LEFT, RIGHT] = [150, 8, 20, 54, 4];

/** A scale has its grid lines, and puts a value between 0 and 1. */
export function linear(values) {
  const most = Math.max(3, ...values);
  const unit = 10 ** Math.floor(Math.log10(most / 3));
  const step = unit * [1, 2, 3, 4, 5, 10].find((times) => 3 * times * unit >= most);
  return { lines: [0, step, 2 * step, 3 * step], at: (value) => value / (3 * step) };
}

export function logarithmic(values) {
  const low = Math.floor(Math.log10(Math.min(1, ...values)));
  const decades = Math.ceil(Math.log10(Math.max(10, ...values))) - low;
  const step = Math.ceil(decades / 5);
  const steps = Math.ceil(decades / step);
  return {
    lines: Array.from({ length: steps + 1 }, (_, line) => 10 ** (low + line * step)),
    at: (value) => (Math.log10(value) - low) / (steps * step),
  };
}

export class Chart {
  #points = [];
  /** Where the pointer is over the chart, if it is. */
  #pointer = null;

  /** `series` has a name and a tone for each line. */
  constructor(container, series, scale, format) {
    Object.assign(this, { container, series, scale, format });
    const point = (x) => {
      this.#pointer = x;
      this.#draw();
    };
    container.onpointermove = (event) => point(event.clientX - container.getBoundingClientRect().left);
    container.onpointerleave = () => point(null);
    addEventListener("resize", () => this.#draw());
    this.#draw();
  }

  /** Adds a value for each line. One that is missing leaves a gap. */
  add(time, values) {
    this.#points = [...this.#points.filter((point) => point.time > time - SPAN_MS), { time, values }];
    this.#draw();
  }

  #draw() {
    const [points, width] = [this.#points, this.container.clientWidth];
    const scale = this.scale(points.flatMap((point) => point.values).filter((value) => value != null));
    const now = points.at(-1)?.time ?? 0;
    const x = (time) => width - RIGHT - ((now - time) / SPAN_MS) * (width - LEFT - RIGHT);
    const y = (value) => HEIGHT - BOTTOM - scale.at(value) * (HEIGHT - TOP - BOTTOM);

    const grid = scale.lines.flatMap((value) => [
      svg("line", { x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 7, y: y(value) + 4, "text-anchor": "end" }, this.format(value)),
    ]);
    const times = [["2 min ago", 1, "start"], ["1 min ago", 0.5, "middle"], ["now", 0, "end"]].map(
      ([words, share, anchor]) =>
        svg("text", { x: x(now - share * SPAN_MS), y: HEIGHT - 3, "text-anchor": anchor }, words),
    );
    const lines = this.series.map(([, tone], line) => {
      const steps = points.map(({ time, values }, index) => {
        if (values[line] == null) return "";
        const before = points[index - 1];
        const isJoined = before?.values[line] != null && time - before.time < GAP_MS;
        const spot = `${x(time).toFixed(1)} ${y(values[line]).toFixed(1)}`;
        return isJoined ? `L${spot}` : `M${spot}h0`;
      });
      return svg("path", { class: tone, d: steps.join("") });
    });

    const pointed = this.#pointer === null ? null : points.find(({ time }) => x(time) >= this.#pointer);
    const cursor = pointed && { x1: x(pointed.time), x2: x(pointed.time), y1: TOP, y2: HEIGHT - BOTTOM };
    const legend = this.series.map(([name, tone], line) => {
      const value = this.format((pointed ?? points.at(-1))?.values[line]);
      return el("div", { class: tone }, el("dt", {}, name), el("dd", {}, value));
    });
    show(
      this.container,
      el("dl", { class: "legend" }, legend),
      svg("svg", { "aria-hidden": true }, grid, times, lines, cursor && svg("line", { class: "cursor", ...cursor })),
    );
  }
}
