// Follows the system's choice of light or dark, until the button overrides it.
"use strict";

function setUpTheme(onChange) {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = (isDark) => {
    root.dataset.theme = isDark ? "dark" : "light";
    onChange();
  };
  system.addEventListener("change", () => apply(system.matches));
  document.getElementById("theme").onclick = () => apply(root.dataset.theme !== "dark");
  apply(system.matches);
}

function themeColour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}
