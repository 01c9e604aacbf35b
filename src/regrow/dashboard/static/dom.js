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

export function patch(parent, children) {
  const wanted = [children].flat(Infinity).map((child) => (child === false ? "" : (child ?? "")));
  let node = parent.firstChild;
  for (const child of wanted) {
    const name = child.isElement ? child.tag : "#text";
    if (node?.nodeName.toLowerCase() !== name || node.described?.key !== child.props?.key) {
      const fresh = create(child);
      if (node) node.replaceWith(fresh);
      else parent.append(fresh);
      node = fresh;
    }
    if (child.isElement) update(node, child);
    else if (node.data !== String(child)) node.data = child;
    node = node.nextSibling;
  }
  while (node) {
    const next = node.nextSibling;
    node.remove();
    node = next;
  }
}

function create(child) {
  if (!child.isElement) return document.createTextNode("");
  if (SVG_TAGS.has(child.tag)) return document.createElementNS(SVG, child.tag);
  return document.createElement(child.tag);
}

function update(node, { props, children }) {
  const before = node.described ?? {};
  node.described = props;
  patch(node, children);
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (value === before[name] || name === "key") continue;
    if (name.startsWith("on")) node[name] = value ?? null;
    else if (name === "style") node.style.cssText = value ?? "";
    else if (name === "value") node.value = value ?? "";
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
}
