// Pages describe what they show, and `patch` changes only what differs, so that a refresh keeps
// focus, scrolling and selected text. Text only ever becomes text nodes, never markup.

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "g", "path", "rect", "line", "circle", "text", "title"]);

/** An element. `spec` is a tag with optional classes, as in "td.num". */
export function h(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  const first = rest[0];
  const hasProps = first?.constructor === Object && !first.isElement;
  const props = hasProps ? { ...rest.shift() } : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return { isElement: true, tag, props, children: rest };
}

/**
 * Make `children` the content of `parent`. An element with a `key` follows it when others come or
 * go. The element `held` is left as it is. A `drawn` property is called after each change.
 */
export function patch(parent, children, held = null) {
  const wanted = [children].flat(Infinity).map((child) => (child === false ? "" : (child ?? "")));
  const keys = new Set(wanted.map((child) => child.props?.key));
  const keyed = new Map();
  for (const each of [...parent.children]) {
    const key = each.described?.key;
    if (key === undefined) continue;
    if (keys.has(key)) keyed.set(key, each);
    else each.replaceWith("");
  }
  let node = parent.firstChild;
  for (const child of wanted) {
    const name = child.isElement ? child.tag : "#text";
    const key = child.props?.key;
    const free = node?.described?.key === undefined ? node : null;
    let own = key === undefined ? free : keyed.get(key);
    keyed.delete(key);
    if (own?.nodeName.toLowerCase() !== name) {
      own = create(child);
      if (free) free.replaceWith(own);
      else parent.insertBefore(own, node);
    } else {
      // What lies between is taken out, since an element that is moved loses its focus.
      while (node && node !== own && own.parentNode) node = removed(node);
      if (node !== own) parent.insertBefore(own, node);
    }
    if (!child.isElement) {
      if (own.data !== String(child)) own.data = child;
    } else if (own !== held) update(own, child, held);
    node = own.nextSibling;
  }
  while (node) node = removed(node);
}

/** Remove `node`, and give the one that followed it. */
function removed(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

function create(child) {
  if (!child.isElement) return document.createTextNode("");
  if (SVG_TAGS.has(child.tag)) return document.createElementNS(SVG, child.tag);
  return document.createElement(child.tag);
}

function update(node, { props, children }, held) {
  const before = node.described ?? {};
  node.described = props;
  patch(node, children, held);
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (value === before[name] || name === "key" || name === "drawn") continue;
    if (name.startsWith("on")) node[name] = value ?? null;
    else if (name === "style") node.style.cssText = value ?? "";
    else if (name === "value") node.value = value ?? "";
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  if (props.drawn) queueMicrotask(() => props.drawn(node)); // once the whole page is in place
}
