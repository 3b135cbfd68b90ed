"""Write the files in gguf/: each tiny model, as llama.cpp's own converter stores it.

    python -m tests.torch.convert_models LLAMA_CPP_SOURCE_FOLDER

They have no tokenizer.
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path

from tests.torch import tiny_models


def main(source):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    conversion, gguf = map(importlib.import_module, ("conversion", "gguf"))
    for name in tiny_models.SETTINGS:
        model, file = tiny_models.build(name), Path(__file__).with_name("gguf") / f"{name}.gguf"
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            tokens = {"model": {"vocab": [*range(tiny_models.VOCABULARY)]}, "added_tokens": []}
            Path(folder, "tokenizer.json").write_text(json.dumps(tokens))  # Gemma 3 counts them
            kind = conversion.get_model_class(type(model).__name__)
            converter = kind(Path(folder), gguf.LlamaFileType.MOSTLY_F16, file, model_name=name)
            converter.set_vocab = lambda: None
            converter.write()


if __name__ == "__main__":
    main(*sys.argv[1:])
