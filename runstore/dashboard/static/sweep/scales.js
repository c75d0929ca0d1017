// The scales of a sweep. Each has `ticks`, their `label`, and `place`, from a value to 0 to 1.

import * as format from "../core/format.js";

const FEW = 12; // values of a setting, which are then spaced evenly
const MAX_LABELS = 14;
const LABEL_LENGTH = 14; // characters
const WIDE = 50; // the ratio of a range from which its scale is logarithmic
const ZERO = 0.08; // the share of a logarithmic scale that sets zero apart

/** Null, and the texts that stand for numbers that are not finite, have no place. */
export const isGiven = (value) =>
  value != null && !["NaN", "Infinity", "-Infinity"].includes(value);

/** Numbers come before text. */
export function order(a, b) {
  const [x, y] = [a, b].map((value) => typeof value === "number");
  return x && y ? a - b : y - x || format.naturally(String(a), String(b));
}

export const isWithin = (value, [low, high]) =>
  value != null && low != null && order(low, value) <= 0 && order(value, high) <= 0;

/** The fewest digits with which no two of these values look alike. */
function digitsFor(values) {
  const isApart = (digits) =>
    new Set(values.map((value) => format.number(value, digits))).size === values.length;
  return [3, 4, 6, 9].find(isApart) ?? 17;
}

export function scaleOf(field, cells) {
  const isSetting = field.startsWith("config:"); // of which an infinity is a value like any other
  const given = cells.filter((value) => (isSetting ? value != null : isGiven(value)));
  const values = [...new Set(given)].sort(order);
  if (values.length <= (isSetting ? FEW : 1) || values.some((value) => typeof value !== "number")) {
    const places = new Map(values.map((value, at) => [value, (at + 0.5) / values.length]));
    const every = Math.ceil(values.length / MAX_LABELS);
    const digits = digitsFor(values.filter((value) => typeof value === "number"));
    const label = (value) => {
      const whole = format.cell(field, value);
      if (typeof value !== "number") return format.shorten(whole, LABEL_LENGTH);
      const short = whole.length > LABEL_LENGTH ? format.number(value, digits) : whole;
      return short === whole || Number(short) === value ? short : `≈${short}`;
    };
    return {
      isByRank: values.length > 2 && values.every((value) => typeof value === "number"),
      ...{ values, ticks: values.filter((_, at) => at % every === 0) },
      place: (value) => places.get(value) ?? null,
      label,
    };
  }
  const [least, high] = [values.find((value) => value > 0), values.at(-1)];
  const isLog = values[0] >= 0 && high / least >= WIDE;
  const [low, bend, start] = isLog
    ? [least, Math.log, values[0] ? 0 : ZERO]
    : [values[0], (v) => v / 2, 0];
  const share = (value) => (bend(value) - bend(low)) / (bend(high) - bend(low));
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((at) =>
    isLog ? low * (high / low) ** at : low * (1 - at) + high * at,
  );
  const digits = digitsFor(ticks);
  return {
    ...{ values, isLog, ticks: start ? [0, ...ticks] : ticks },
    place: (value) =>
      typeof value !== "number" ? null : isLog && !value ? 0 : start + (1 - start) * share(value),
    label: (value) => format.number(value, digits),
  };
}
