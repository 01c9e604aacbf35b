"""Steps in WebAssembly."""
