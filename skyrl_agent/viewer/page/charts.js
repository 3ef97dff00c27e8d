// Line charts and stacked bars over steps, as SVG.

import { el, svg } from "./dom.js";
import { figure } from "./text.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [420, 220, 62, 408, 10, 182];
const MOST_BARS = 80;
const MOST_POINTS = 150;

function ticks(low, high, { whole, most = 5 }) {
  const rough = (high - low) / most;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(whole ? 1 : 0, unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999));
  const first = Math.floor(low / gap + 1e-9);
  const length = Math.ceil(high / gap - 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => Number(((first + index) * gap).toPrecision(12)));
}

const extent = (values, start) => values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], start);

/** The axes, with the functions that place a step and a value. */
function frame({ title, unit, top = 0, whole }, steps, values, margin) {
  const [low, high] = extent(values, [0, top]);
  const levels = ticks(low, high > low ? high : low + 1, { whole });
  const pad = steps.length > 1 ? margin : 1;
  const [first, last] = [steps[0] - pad, steps.at(-1) + pad];
  const x = (step) => LEFT + ((step - first) / (last - first)) * (RIGHT - LEFT);
  const y = (value) => BOTTOM - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (BOTTOM - TOP);
  const picture = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title });
  for (const level of levels) {
    picture.append(
      svg("line", { class: "grid", x1: LEFT, x2: RIGHT, y1: y(level), y2: y(level) }),
      svg("text", { x: LEFT - 6, y: y(level) + 4, "text-anchor": "end" }, figure(level)),
    );
  }
  for (const step of ticks(first, last, { whole: true, most: 7 }).filter(
    (step) => step >= steps[0] && step <= steps.at(-1),
  )) {
    picture.append(svg("text", { x: x(step), y: BOTTOM + 15, "text-anchor": "middle" }, figure(step)));
  }
  picture.append(
    svg("text", { x: (LEFT + RIGHT) / 2, y: HEIGHT - 5, "text-anchor": "middle" }, "step"),
    svg("text", { transform: `translate(12 ${(TOP + BOTTOM) / 2}) rotate(-90)`, "text-anchor": "middle" }, unit),
  );
  return { picture, x, y };
}

/** The legend gives the last values, or those of the step under the pointer. A click opens that step. */
function card(chart, steps, series, { picture, x }) {
  const legend = el("div.legend");
  const rule = svg("line", { class: "rule", y1: TOP, y2: BOTTOM, visibility: "hidden" });
  const measured = [...steps.keys()].filter((index) => series.some(({ values }) => values[index] != null));
  function tell(index, isPointed) {
    const entries = series.map(({ label, values, low, high }, number) => {
      const interval = low?.[index] != null && ` (${figure(low[index])} to ${figure(high[index])})`;
      return el("span", el(`i.series-${number}`), `${label} `, el("b", figure(values[index])), interval);
    });
    legend.replaceChildren(el("span", `step ${steps[index]}`), ...entries);
    for (const name of ["x1", "x2"]) rule.setAttribute(name, x(steps[index]));
    rule.setAttribute("visibility", isPointed ? "visible" : "hidden");
  }
  function nearest(event) {
    const box = picture.getBoundingClientRect();
    const distance = (index) => Math.abs(x(steps[index]) - ((event.clientX - box.left) * WIDTH) / box.width);
    return measured.reduce((best, index) => (distance(index) < distance(best) ? index : best));
  }
  picture.append(rule);
  picture.addEventListener("pointermove", (event) => tell(nearest(event), true));
  picture.addEventListener("pointerleave", () => tell(measured.at(-1), false));
  picture.addEventListener("click", (event) => chart.open(steps[nearest(event)]));
  tell(measured.at(-1), false);
  return el("figure.card", el("figcaption", chart.title), picture, legend);
}

/** Each series has `values` by step, with nulls, and perhaps the `low` and `high` of an interval. */
export function lineChart(chart, steps, series) {
  const all = series.flatMap(({ values, low = [], high = [] }) => [...values, ...low, ...high]);
  const axes = frame(
    chart,
    steps,
    all.filter((value) => value != null),
    0,
  );
  const { picture, x, y } = axes;
  const points = (values) =>
    steps.flatMap((step, index) => (values[index] == null ? [] : [[x(step), y(values[index])]]));
  series.forEach(({ values, low = values, high = values }, number) => {
    const mean = (own) => own.reduce((sum, v) => sum + v, 0) / own.length;
    const [line, colour] = [thinned(points(values), mean), `series-${number}`];
    // The picture's y runs downwards.
    const bottom = thinned(points(low), (own) => Math.max(...own));
    const top = thinned(points(high), (own) => Math.min(...own));
    if (low !== values || line.length < points(values).length) {
      const outline = [...bottom, ...top.reverse()].join(" ");
      picture.append(svg("polygon", { class: `band ${colour} ${line.length === 1 ? "lone" : ""}`, points: outline }));
    }
    picture.append(svg("polyline", { class: `line ${colour}`, points: line.join(" ") }));
    if (line.length <= 40) picture.append(...line.map(([cx, cy]) => svg("circle", { class: colour, cx, cy, r: 2.6 })));
  });
  return card(chart, steps, series, axes);
}

/** A long line becomes the means of neighbouring steps, in a band from their least to their greatest. */
function thinned(points, merge) {
  const span = Math.ceil(points.length / MOST_POINTS) || 1;
  return Array.from({ length: Math.ceil(points.length / span) }, (_, index) => {
    const own = points.slice(index * span, (index + 1) * span);
    return [(own[0][0] + own.at(-1)[0]) / 2, merge(own.map(([, y]) => y))];
  });
}

/** In a long run, a bar is the mean of neighbouring steps. */
export function barChart(chart, steps, series) {
  const span = Math.ceil(steps.length / MOST_BARS);
  const bars = [];
  for (let start = 0; start < steps.length; start += span) {
    const own = steps.slice(start, start + span);
    const heights = series.map(
      ({ values }) => values.slice(start, start + span).reduce((sum, v) => sum + v, 0) / own.length,
    );
    bars.push({ first: own[0], last: own.at(-1), heights });
  }
  const axes = frame(
    chart,
    steps,
    bars.map(({ heights }) => heights.reduce((sum, v) => sum + v, 0)),
    0.5,
  );
  const { picture, x, y } = axes;
  for (const { first, last, heights } of bars) {
    const [left, width] = [x(first - 0.4), x(last + 0.4) - x(first - 0.4)];
    let base = 0;
    heights.forEach((height, number) => {
      if (height <= 0) return;
      picture.append(
        svg("rect", {
          class: `series-${number}`,
          x: left,
          width,
          y: y(base + height),
          height: y(base) - y(base + height),
        }),
      );
      base += height;
    });
  }
  return card(chart, steps, series, axes);
}
