"use strict";

// This runs before the body, so that a long page has its theme while it loads.
{
  const KEY = "raceprobe-theme";
  const style = document.documentElement.style;
  try {
    style.colorScheme = localStorage.getItem(KEY) ?? "";
  } catch {
    // A sandboxed page has no storage, and follows the system.
  }
  addEventListener("click", ({ target }) => {
    if (target.id !== "theme") return;
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const chosen = (style.colorScheme || system) === "dark" ? "light" : "dark";
    // Switching back to the system's theme follows the system again.
    style.colorScheme = chosen === system ? "" : chosen;
    try {
      localStorage.setItem(KEY, style.colorScheme);
    } catch {
      // The choice then lasts until the page is closed.
    }
  });
}
