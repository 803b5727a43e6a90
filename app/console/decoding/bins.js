// The last bins of a session, stitched together from overlapping looks at it.

import { within } from "../format.js";

const TABLES = ["spikes", "emg", "true_emg"];
const SECONDS = 8;
const [FEWEST_BINS, MOST_BINS] = [128, 1000];

/** `spikes[i]`, `emg[i]` and `true_emg[i]` are the rows of bin `first + i`, or null if they were not seen. */
export class Bins {
  constructor(binSize) {
    this.length = within(Math.round(SECONDS / binSize), FEWEST_BINS, MOST_BINS);
    this.first = this.next = 0;
    for (const name of TABLES) this[name] = Array(this.length).fill(null);
  }

  /** Take in a view's `recent`. */
  add(recent) {
    const next = recent.start + recent.spikes.length;
    const first = Math.max(0, next - this.length);
    const wasReset = next < this.next;
    for (const name of TABLES) {
      const [seen, fresh] = [wasReset ? [] : this[name], recent[name] ?? []];
      const row = (bin) => fresh[bin - recent.start] ?? seen[bin - this.first] ?? null;
      this[name] = Array.from({ length: this.length }, (_, index) => row(first + index));
    }
    [this.first, this.next] = [first, next];
  }
}
