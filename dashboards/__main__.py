from dashboards import generate

for path, text in generate().items():
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
