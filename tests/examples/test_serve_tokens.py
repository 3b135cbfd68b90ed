import numpy as np

import numbakern as nk
from bench.harness.examples import import_example
from tests.runtime.subprocesses import run_python


def test_the_example_finds_each_request_the_same_alone(device):
    printed = run_python("examples/serve_tokens.py", "--device", device.name, "--requests", 3)
    assert printed.startswith("3 requests got ")
    assert printed.count(" tokens alone") == 3


def test_answers_in_reused_slots_are_those_of_a_plain_loop(device):
    example = import_example("serve_tokens")
    requests, server = example.made_up_requests(8), example.Server(device.xp, 3)
    answers, steps = server.serve(requests)
    assert steps < sum(request.length for request in requests) / 2
    for request, answer in zip(requests, answers, strict=True):
        settings, tokens = dict(request.settings), []
        amounts = {name: settings.pop(name) for name in ("repetition", "frequency")}
        for step in range(request.length):
            state = [*request.prompt, *tokens][-1] % example.STATES
            logits = server.table[state, : example.VOCABULARY]
            history = device.array(tokens, np.int64)
            logits = nk.sampling.apply_penalties(logits, history, request.prompt, **amounts)
            tokens.append(int(nk.sample(logits, offset=step, **settings)))
        assert answer == tokens
