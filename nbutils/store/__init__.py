"""Storage: paths and hub ids, downloads, file formats, atomic writes and the conversion cache."""
