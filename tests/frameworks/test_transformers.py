import pytest
import torch
import transformers

from namedloader import NamedCollate, named
from sentences import OPTIONS, SENTENCES, Bag
from support import assert_trains_alike

SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}


def text():
    return {
        "input_ids": named(torch.randint(50, (2, 6)), "batch", "time"),
        "attention_mask": named(
            (torch.arange(6) < torch.tensor([[6], [4]])).long(), "batch", "time"
        ),
    }


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "vit"])
def test_models_give_the_outputs_and_gradients_of_plain_batches(kind, attention):
    if kind == "vit":
        config = transformers.ViTConfig(image_size=8, patch_size=4, **SMALL)
        inputs = {"pixel_values": named(torch.randn(2, 3, 8, 8), "batch", "channel", "y", "x")}
    elif kind == "bert":
        config, inputs = transformers.BertConfig(vocab_size=50, **SMALL), text()
    else:
        config, inputs = (
            transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2),
            text(),
        )
    model = transformers.AutoModel.from_config(config, attn_implementation=attention).train()
    output = assert_trains_alike(model, lambda m, x: m(**x).last_hidden_state, inputs)
    kept = {
        "bert": ("batch", "time", None),
        "vit": ("batch", None, None),
        "gpt2": ("batch", "time", None),
    }
    assert output.names == kept[kind]


@pytest.mark.parametrize("kind", ["opt", "deberta", "deberta-v2", "llama"])
def test_more_models_keep_their_names(kind):
    extra = {"ffn_dim": 32, "word_embed_proj_dim": 16} if kind == "opt" else {}
    if "deberta" in kind:
        extra = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, **SMALL, **extra)
    model = transformers.AutoModel.from_config(config).train()
    output = assert_trains_alike(model, lambda m, x: m(**x).last_hidden_state, text())
    assert output.names[:2] == ("batch", "time")


def test_patchtst_with_a_past_and_a_future():
    config = transformers.PatchTSTConfig(
        num_input_channels=2, context_length=8, prediction_length=4, d_model=8
    )
    inputs = {
        "past_values": named(torch.randn(3, 8, 2), "batch", "past", "channel"),
        "future_values": named(torch.randn(3, 4, 2), "batch", "future", "channel"),
    }
    model = transformers.PatchTSTForPrediction(config)
    assert assert_trains_alike(model, lambda m, x: m(**x).loss, inputs).isfinite()


def test_trainer(tmp_path, workers):
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        dataloader_num_workers=workers,
        remove_unused_columns=False,
        label_names=["labels"],
        report_to=[],
        use_cpu=True,
    )
    model = Bag()
    trainer = transformers.Trainer(
        model, arguments, data_collator=NamedCollate(**OPTIONS), train_dataset=SENTENCES
    )
    trainer.train()
    assert sorted(model.seen) == list(range(16))
    assert trainer.predict(SENTENCES).predictions.shape == (16, 2)
