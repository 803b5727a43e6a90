// The plots, on uPlot. Each function fills an element, and returns `draw` and `destroy`.

import { within } from "../format.js";

const FONT = "11px Inter, system-ui, sans-serif";
const [LABEL_LETTERS, AXIS_HEIGHT] = [20, 30];
// A mark's opacity for 0, 1, 2 and more spikes.
const OPACITY = [0, 90, 170, 255];
// Bins that went by between two looks are shaded, so that they do not pass for silence.
const UNSEEN_OPACITY = 20;
const TREND_POINTS = 150;

const colour = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const line = (name, width) => ({ stroke: colour(name), width, points: { show: false }, pxAlign: 0 });
const axis = (options) => ({
  font: FONT,
  stroke: colour("muted"),
  ticks: { show: false },
  grid: { show: false },
  ...options,
});
const timeAxis = () =>
  axis({
    size: AXIS_HEIGHT,
    space: 70,
    grid: { stroke: colour("line"), width: 1 },
    values: (_, seconds) => seconds.map((second) => `${second.toLocaleString("en")} s`),
  });
const times = (bins, binSize) => bins.emg.map((_, index) => (bins.first + index) * binSize);

const short = (name) => (name.length > LABEL_LETTERS ? `${name.slice(0, LABEL_LETTERS - 1)}…` : name);

/** Room for the muscles' names. The raster leaves the same, so that the two share their time axis. */
function labelWidth(muscles) {
  const ruler = Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), { font: FONT });
  return Math.ceil(
    8 + Math.max(...["1,000", ...muscles].map((name) => ruler.measureText(short(name)).width)),
  );
}

/** `dataOf` turns the arguments of `draw` into uPlot's columns. */
function mount(parent, options, yRange, dataOf) {
  const plot = new uPlot(
    {
      width: parent.clientWidth,
      padding: [8, 16, 0, 0],
      legend: { show: false },
      cursor: { show: false },
      scales: { x: { time: false }, y: { range: yRange } },
      ...options,
    },
    options.series.map(() => []),
    parent,
  );
  const resizes = new ResizeObserver(() =>
    plot.setSize({ width: parent.clientWidth, height: options.height }),
  );
  resizes.observe(parent);
  return {
    draw: (...values) => plot.setData(dataOf(...values)),
    destroy() {
      resizes.disconnect();
      plot.destroy();
    },
  };
}

/** Counts as a picture of one pixel per bin and unit, which costs the same however many spikes there are. */
export function rasterPlot(parent, { units, muscles, bin_size_s }, bins) {
  const picture = new OffscreenCanvas(bins.length, units).getContext("2d");
  const pixels = picture.createImageData(bins.length, units);

  function paint({ ctx, bbox }) {
    bins.spikes.forEach((row, bin) => {
      const blank = bins.first + bin < bins.next ? UNSEEN_OPACITY : 0;
      for (let unit = 0; unit < units; unit++) {
        pixels.data[4 * ((units - 1 - unit) * bins.length + bin) + 3] = row
          ? OPACITY[Math.min(row[unit], 3)]
          : blank;
      }
    });
    picture.putImageData(pixels, 0, 0);
    Object.assign(picture, { globalCompositeOperation: "source-in", fillStyle: colour("ink")() });
    picture.fillRect(0, 0, bins.length, units);
    // Without smoothing, a picture that is shrunk loses whole units or bins.
    ctx.imageSmoothingEnabled = units > bbox.height || bins.length > bbox.width;
    ctx.imageSmoothingQuality = "high";
    ctx.drawImage(picture.canvas, bbox.left, bbox.top, bbox.width, bbox.height);
  }

  const options = {
    height: AXIS_HEIGHT + within(units, 170, 400),
    series: [{}, { paths: () => null, points: { show: false } }],
    axes: [timeAxis(), axis({ size: labelWidth(muscles), incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500] })],
    hooks: { draw: [paint] },
  };
  return mount(
    parent,
    options,
    () => [-0.5, units - 0.5],
    () => [times(bins, bin_size_s), bins.emg.map(() => 0)],
  );
}

/** One lane per muscle, spanning the values that it has shown. The true EMG lies under the decoded. */
export function tracesPlot(parent, { muscles, bin_size_s }, bins) {
  const ranges = muscles.map(() => ({ low: Infinity, high: -Infinity }));
  const lane = (muscle) => muscles.length - 1 - muscle;

  function columns() {
    const tables = [bins.true_emg, bins.emg];
    for (const row of tables.flat()) {
      row?.forEach((value, muscle) => {
        if (value === null) return;
        ranges[muscle].low = Math.min(ranges[muscle].low, value);
        ranges[muscle].high = Math.max(ranges[muscle].high, value);
      });
    }
    const inLane = (table, { low, high }, muscle) =>
      table.map((row) =>
        (row?.[muscle] ?? null) !== null
          ? lane(muscle) + 0.05 + (0.9 * (row[muscle] - low)) / (high - low || 1)
          : null,
      );
    return [
      times(bins, bin_size_s),
      ...tables.flatMap((table) => ranges.map((range, muscle) => inLane(table, range, muscle))),
    ];
  }

  const lines = (name, width) => muscles.map(() => line(name, width));
  const options = {
    height: AXIS_HEIGHT + muscles.length * within(320 / muscles.length, 24, 80),
    series: [{}, ...lines("truth", 1), ...lines("accent", 1.4)],
    axes: [
      timeAxis(),
      axis({
        size: labelWidth(muscles),
        splits: () => muscles.map((_, muscle) => lane(muscle) + 0.3),
        values: () => muscles.map(short),
      }),
    ],
  };
  return mount(parent, options, () => [0, muscles.length], columns);
}

/** A small line from zero to at least `top`. `draw(value)` adds a point. */
export function trendPlot(parent, top) {
  const values = Array(TREND_POINTS).fill(null);
  const options = {
    height: 36,
    padding: [3, 0, 3, 0],
    series: [{}, line("accent", 1.4)],
    axes: [{ show: false }, { show: false }],
  };
  return mount(
    parent,
    options,
    (_, __, high) => [0, Math.max(top, high)],
    (value) => {
      values.push(value);
      values.shift();
      return [values.map((_, index) => index), values];
    },
  );
}
