const form = document.querySelector("form");
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function applyFilters() {
  const { search, ...choices } = Object.fromEntries(new FormData(form));
  const words = search.toLowerCase().split(/\s+/);
  const chosen = Object.entries(choices).filter(([, value]) => value);
  for (const row of all(".case")) {
    const name = row.dataset.name.toLowerCase();
    const fits = words.every((word) => name.includes(word));
    row.hidden = !fits || chosen.some(([key, value]) => row.dataset[key] !== value);
  }
  // Plots, sections and the rows that compare targets follow the cases that are left.
  const names = new Set();
  for (const section of all("section.series")) {
    const left = all(".case:not([hidden])", section).map((row) => row.dataset);
    left.forEach((each) => names.add(each.name));
    section.hidden = !left.length;
    for (const figure of all("figure", section)) {
      const { operator, stage } = figure.dataset;
      figure.hidden = !left.some((each) => each.operator === operator && each.stage === stage);
    }
  }
  for (const row of all(".wide tr[data-name]")) row.hidden = !names.has(row.dataset.name);
  form.querySelector("output").value = `${all(".case:not([hidden])").length} of ${all(".case").length} cases`;
}

form.hidden = false;
form.addEventListener("input", applyFilters);
form.addEventListener("submit", (event) => event.preventDefault());
applyFilters();
