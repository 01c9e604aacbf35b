// Places a graph's nodes in columns, left to right. Nodes come parents first.

const ROOMY = { width: 148, height: 48, across: 40, down: 14, lane: 8 };
const SLIM = { width: 148, height: 22, across: 40, down: 5, lane: 0 };
const DENSE = { width: 12, height: 12, across: 72, down: 4 };
const MOST_LABELLED = 80;
const MOST_ROOMY_ROWS = 7;
const MOST_LANES = 400;
const DENSE_ROWS = 28;
const MARGIN = 6;

const earlier = (node) => new Set([...node.parents, ...(node.when == null ? [] : [node.when])]);
const mean = (values) => values.reduce((a, b) => a + b, 0) / values.length;

/** An edge that skips columns gets a lane in each, so that it runs through no node. */
function arrange(nodes, lanes) {
  const columns = [];
  const slots = new Map();
  const edges = [];
  const add = (slot) => ((columns[slot.column] ??= []).push(slot), slot);
  for (const node of nodes) {
    const sources = [...earlier(node)].map((name) => slots.get(name));
    const column = sources.reduce((most, each) => Math.max(most, each.column + 1), 0);
    const slot = add({ name: node.name, column, before: [], after: [] });
    slots.set(node.name, slot);
    for (const source of sources) {
      const route = [source];
      for (let at = source.column + 1; at < column && lanes-- > 0; at++) {
        route.push(add({ column: at, before: [], after: [] }));
      }
      route.push(slot);
      route.slice(1).forEach((each, at) => (each.before.push(route[at]), route[at].after.push(each)));
      edges.push({ from: source.name, to: node.name, gate: !node.parents.includes(source.name), route });
    }
  }
  return { columns, slots, edges };
}

/** Fewer edges cross once each slot lies near the middle of its neighbours. */
function untangle(columns) {
  const number = (column) => column.forEach((slot, at) => (slot.rank = (at + 0.5) / column.length));
  columns.forEach(number);
  for (const side of ["before", "after", "before", "after", "before"]) {
    for (const column of side === "before" ? columns : columns.toReversed()) {
      for (const slot of column) {
        if (slot[side].length) slot.rank = mean(slot[side].map((each) => each.rank));
      }
      number(column.sort((a, b) => a.rank - b.rank));
    }
  }
}

/** Each slot's `x` is its left edge, and its `y` its middle. */
function placeLabelled(columns, { width, height, across, down, lane }) {
  const room = (slot) => (slot.name == null ? lane : height) + down;
  const heights = columns.map((column) => column.reduce((total, slot) => total + room(slot), -down));
  const tallest = Math.max(...heights);
  columns.forEach((column, at) => {
    let y = MARGIN + (tallest - heights[at]) / 2;
    for (const slot of column) {
      Object.assign(slot, { x: MARGIN + at * (width + across), y: y + (room(slot) - down) / 2 });
      y += room(slot);
    }
  });
  return [columns.length * (width + across) - across, tallest];
}

/** A tall column is folded into a block. */
function placeDense(columns) {
  const pitch = DENSE.height + DENSE.down;
  const across = columns.length > 16 ? DENSE.across / 4 : DENSE.across;
  const widthOf = (column) => Math.ceil(column.length / DENSE_ROWS);
  const tallest = columns.reduce((most, each) => Math.max(most, Math.ceil(each.length / widthOf(each))), 0);
  let x = MARGIN;
  for (const column of columns) {
    const wide = widthOf(column);
    const top = MARGIN + ((tallest - Math.ceil(column.length / wide)) * pitch + DENSE.height) / 2;
    column.forEach((slot, at) =>
      Object.assign(slot, { x: x + (at % wide) * pitch, y: top + Math.floor(at / wide) * pitch }));
    x += wide * pitch + across;
  }
  return [x - across - MARGIN, tallest * pitch];
}

function curve(route, width) {
  return route.map(({ x, y }, at) => {
    if (!at) return `M${x + width} ${y}`;
    const from = route[at - 1];
    const middle = (from.x + width + x) / 2;
    return `C${middle} ${from.y} ${middle} ${y} ${x} ${y}${at < route.length - 1 ? `h${width}` : ""}`;
  }).join("");
}

export function layOut(nodes) {
  const dense = nodes.length > MOST_LABELLED;
  const { columns, slots, edges } = arrange(nodes, dense ? 0 : MOST_LANES);
  untangle(columns);
  const tall = (column) => column.filter((slot) => slot.name != null).length > MOST_ROOMY_ROWS;
  const size = dense ? DENSE : columns.some(tall) ? SLIM : ROOMY;
  const [width, height] = dense ? placeDense(columns) : placeLabelled(columns, size);
  for (const edge of edges) edge.path = curve(edge.route, size.width);
  return { dense, roomy: size === ROOMY, size, slots, edges, width: width + 2 * MARGIN, height: height + 2 * MARGIN };
}
