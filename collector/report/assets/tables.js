// Sorting and searching.

function setUpTable(figure) {
  const body = figure.querySelector("tbody");
  const rows = [...body.rows];
  const headings = [...figure.querySelectorAll("th")];
  headings.forEach((heading, column) => {
    const isNumber = heading.classList.contains("number");
    const compare = isNumber
      ? (a, b) => (a.dataset.value ?? 0) - (b.dataset.value ?? 0)
      : (a, b) => a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    heading.querySelector("button").onclick = () => {
      const descends = heading.ariaSort ? heading.ariaSort === "ascending" : isNumber;
      for (const other of headings) other.removeAttribute("aria-sort");
      heading.ariaSort = descends ? "descending" : "ascending";
      rows.sort((a, b) => (descends ? -1 : 1) * compare(a.cells[column], b.cells[column]));
      body.append(...rows);
    };
  });
  figure.querySelector("input").oninput = ({ target }) => {
    const wanted = target.value.toLowerCase();
    const has = (cell) => !cell.dataset.value && cell.textContent.toLowerCase().includes(wanted);
    for (const row of rows) row.hidden = ![...row.cells].some(has);
    const count = rows.filter((row) => !row.hidden).length;
    figure.querySelector("output").value = wanted ? `${count} of ${rows.length}` : "";
  };
}
