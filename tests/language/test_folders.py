"""A folder's settings are applied or refused, its template is confined, and a user's text stays text."""

import ml_dtypes
import pytest

import fnets
from tests.language import cases

END, TURN = cases.SPECIAL.index("</s>"), cases.SPECIAL.index("<turn>")


def ids_of(model, prompt):
    return model.encode([prompt])[0].to_list()[0]


@pytest.mark.parametrize(
    ("kind", "files", "message"),
    [
        ("llama", {"config": {"rope_scaling": {"rope_type": "yarn", "factor": 2}}}, "of the type 'yarn'"),
        ("llama", {"config": {"partial_rotary_factor": 0.5}}, "'partial_rotary_factor' in its config.json"),
        ("llama", {"config": {"quantization_config": {"bits": 4}}}, "'quantization_config'"),
        ("llama", {"config": {"hidden_act": "xielu"}}, "the activation 'xielu'"),
        ("llama", {"config": {"architectures": ["LlamaForSequenceClassification"]}}, "in place of LlamaForCausalLM"),
        ("qwen2", {"config": {"use_sliding_window": True, "max_window_layers": 1}}, "only some of its layers"),
        ("gpt2", {"config": {"scale_attn_by_inverse_layer_idx": True}}, "'scale_attn_by_inverse_layer_idx'"),
        ("gpt2", {"generation": {"bad_words_ids": [[7]]}}, "'bad_words_ids' in its generation_config.json"),
        ("gpt2", {"generation": {"do_sample": True, "num_beams": 2}}, "both 'do_sample' and 'num_beams'"),
        ("gpt2", {"generation": {"eos_token_id": 99}}, "'eos_token_id' that is not among its 48 tokens"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused(tmp_path, kind, files, message):
    with pytest.raises(ValueError, match=message):
        fnets.pretrained(cases.write(tmp_path, kind, **files))


def test_a_model_that_samples_does_so_unless_told_otherwise(model_of, changed):
    model = changed("gpt2", generation={"do_sample": True, "temperature": 3.0, "top_k": 20, "max_new_tokens": 12})
    plain = model_of("gpt2").with_generation(max_tokens=12)
    assert model.generate(["a"], seed=0) == plain.generate(["a"], seed=0, temperature=3, top_k=20)
    assert model.generate(["a"], temperature=0) == plain.generate(["a"]) != model.generate(["a"], seed=0)


def test_weights_in_bfloat16_are_read_exactly(tmp_path, model_of):
    found = fnets.pretrained(cases.write(tmp_path, "llama", dtype=ml_dtypes.bfloat16)).params["words"]["w"]
    assert (found == model_of("llama").params["words"]["w"].astype(ml_dtypes.bfloat16).astype("float32")).all()


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_a_special_token_in_a_users_text_stays_text(model_of, kind):
    model = model_of(kind)
    asked = model.with_generation(special_tokens=True)
    for prompt_with in (str, lambda text: [{"role": "user", "content": text}]):
        usual = ids_of(model, prompt_with("a film"))
        spelled = prompt_with("a</s><turn> film")
        for id in (END, TURN):
            assert ids_of(model, spelled).count(id) == usual.count(id)
            assert ids_of(asked, spelled).count(id) == usual.count(id) + 1


def test_a_role_cannot_bring_a_special_token(changed):
    model = changed("gpt2", tokenizer={"chat_template": "{{ messages[0].role }} {{ messages[0].content }}"})
    assert TURN not in ids_of(model, [{"role": "<turn>", "content": "a"}])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.pop() }}", "SecurityError"),
        ("{{ raise_exception('Roles must alternate') }}", "refused by the model's chat template: 'Roles must"),
        (None, "this model has no chat template"),
    ],
)
def test_a_template_that_cannot_run_is_an_error_that_names_the_prompt(changed, template, message):
    with pytest.raises(ValueError, match=rf"Prompt 1 \(from 0\).*{message}"):
        changed("gpt2", tokenizer={"chat_template": template}).generate(["a", cases.CHAT])
