// Highlights the languages that lazygrad writes: CUDA C, OpenCL C, LLVM IR and its own loops.

const TYPES = /(?:i\d+|u?(?:int|char|short|long)\d*|b?float\d*|double\d*|half|bool|void|ptr|label|unsigned)\b/;
const C_WORDS = /(?:if|else|for|while|do|return|break|const|extern|struct|union|class|template|typedef|static|asm|volatile|__\w+)\b/;
const LLVM_WORDS = /(?<== )[a-z]+\b|(?:define|declare|store|br|ret|call|to)\b/;
const LOOP_WORDS = /(?:map|reduce|contract|attention|scatter|routine|bundle|collective)(?= )/;

function highlighted(source, language) {
  const [comment, keyword] = { llvm: [/;.*/, LLVM_WORDS], loop: [/#.*/, LOOP_WORDS] }[language] ?? [/\/\/.*/, C_WORDS];
  const kinds = {
    comment,
    string: /"(?:[^"\\\n]|\\.)*"|#pragma.*|#define/,
    name: /%[\w.]+/,
    keyword,
    type: TYPES,
    function: /@?[A-Za-z_][\w.]*(?=\()/,
    number: /\d[\w.]*(?:(?<=[ep])[-+]\d+f?)?/,
    word: /\w+/,
  };
  const pattern = new RegExp(Object.entries(kinds).map(([kind, x]) => `(?<${kind}>${x.source})`).join("|"), "g");
  // The browser lays out only the stretches in view, since a kernel can have thousands of lines.
  const stretches = source.match(/(?:[^\n]*\n){1,60}|[^\n]+/g) ?? [];
  return html("pre", { id: "source" }, stretches.map((text) => html("div", {}, tokens(text, pattern))));
}

function tokens(text, pattern) {
  const parts = [];
  let written = 0;
  for (const match of text.matchAll(pattern)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    if (kind === "name" || kind === "word") continue;
    parts.push(text.slice(written, match.index), html("span", { class: kind }, match[0]));
    written = match.index + match[0].length;
  }
  return [...parts, text.slice(written)];
}
