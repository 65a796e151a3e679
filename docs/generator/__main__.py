from docs.generator.pages import DIRECTORY, render_pages

for name, text in render_pages().items():
    (DIRECTORY / name).write_text(text)
