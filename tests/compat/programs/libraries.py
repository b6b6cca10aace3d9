"""Runs the usual tasks of popular libraries on tiny models, and writes their results to a JSON file.

    libraries.py FOLDER OTHER TASK...

Each task works in its own folder in FOLDER. If it has one in OTHER too, it resumes from the checkpoint there. Weights
and data come from NumPy, since a seed gives each framework other numbers.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32))


def seeded(model, scale=0.2):
    with torch.no_grad():
        for seed, (name, p) in enumerate(model.named_parameters()):
            p.copy_(normal(*p.shape, seed=seed) * scale + (p.ndim == 1 and name.endswith("weight")))
    return model


def sample(x, count=24):
    """Some of the elements, from all over."""
    flat = torch.as_tensor(x).detach().flatten()
    return flat[:: max(1, len(flat) // count)].tolist()


def scalars_logged(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [[event.step, event.value] for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def classified_points():
    x = normal(16, 4)
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :3].argmax(1)), batch_size=8)


def classifier():
    return seeded(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)))


def lora(folder, checkpoints):
    """Six steps of `Trainer`, or the last three."""
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    seeded(AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=32, **sizes))).save_pretrained(folder / "base")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder / "base"), LoraConfig(r=2))
    seeded(nn.ParameterList(p for p in model.parameters() if p.requires_grad))
    ids = normal(8, 6).mul(8).abs().long()
    arguments = TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        learning_rate=0.02,
        per_device_train_batch_size=4,
        train_sampling_strategy="sequential",
        report_to="tensorboard",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in ids])
    trainer.train(checkpoints and str(checkpoints / "checkpoint-3"))
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder / "base"), folder / "checkpoint-6")
    (run,) = (folder / "runs").iterdir()
    logged = {name: scalars_logged(run, f"train/{name}") for name in ("loss", "grad_norm", "learning_rate")}
    return {"logged": logged, "merged": sample(tuned.merge_and_unload()(ids[:4]).logits)}


def lightning(folder, checkpoints):
    """Four epochs with a `MetricCollection`, or the last two."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import TensorBoardLogger
    from torchmetrics import MetricCollection, SumMetric
    from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

    class Task(lightning.LightningModule):
        def __init__(self, rate):
            super().__init__()
            self.save_hyperparameters()
            self.model, self.total = classifier(), SumMetric()
            self.metrics = MetricCollection({"accuracy": MulticlassAccuracy(3), "f1": MulticlassF1Score(3)})
            self.total.persistent(True)

        def training_step(self, batch, _):
            loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
            self.total.update(loss.detach())
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, _):
            self.metrics(self.model(batch[0]), batch[1])
            self.log_dict(self.metrics)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]

    task, logger = Task(0.05), TensorBoardLogger(folder)
    saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    options = {"log_every_n_steps": 1, "gradient_clip_val": 0.5, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=4, logger=logger, callbacks=[saving], **options)
    trainer.fit(task, classified_points(), classified_points(), ckpt_path=checkpoints and checkpoints / "epoch=1.ckpt")
    loaded = Task.load_from_checkpoint(folder / "epoch=3.ckpt")
    logged = {name: scalars_logged(logger.log_dir, name) for name in ("loss", "accuracy", "f1")}
    return {"logged": logged, "total": loaded.total.sum_value.item(), "outputs": sample(loaded.model(normal(2, 4)))}


def accelerate(folder, checkpoints):
    """Four epochs with accumulated gradients, or the last two. Then the weights fill a model that has none."""
    from accelerate import Accelerator, init_empty_weights, load_checkpoint_and_dispatch

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), classifier()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    model, optimizer, data, schedule = accelerator.prepare(model, optimizer, classified_points(), schedule)
    if checkpoints:
        accelerator.load_state(checkpoints / "1")
    losses = []
    for epoch in range(2 if checkpoints else 0, 4):
        for x, labels in data:
            with accelerator.accumulate(model):
                accelerator.backward(loss := nn.functional.cross_entropy(model(x), labels))
                optimizer.step(), schedule.step(), optimizer.zero_grad()
            losses.append(loss.item())
        accelerator.save_state(folder / str(epoch))
    with init_empty_weights():
        empty = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    assert empty[0].weight.is_meta
    places = {"device_map": {"0": "cpu", "1": "cpu", "2": "disk"}, "offload_folder": folder / "offloaded"}
    filled = load_checkpoint_and_dispatch(empty, str(folder / "3" / "model.safetensors"), **places)
    return {"logged": {"loss": losses}, "outputs": sample(filled(normal(2, 4)))}


def diffusers(folder, _):
    from diffusers import DDIMPipeline, DDIMScheduler, DPMSolverMultistepScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = UNet2DModel(4, layers_per_block=1, norm_num_groups=2, attention_head_dim=4, **blocks)
    DDIMPipeline(seeded(unet, 0.1), DDIMScheduler(20)).save_pretrained(folder)
    pipeline = DDIMPipeline.from_pretrained(folder)
    unet, losses = pipeline.unet.train(), []
    optimizer = torch.optim.SGD(unet.parameters(), 0.02)
    for step in range(3):
        noise, times = normal(2, 3, 4, 4, seed=step), torch.tensor([step, 15])
        noisy = pipeline.scheduler.add_noise(normal(2, 3, 4, 4, seed=9), noise, times)
        (loss := nn.functional.mse_loss(unet(noisy, times).sample, noise)).backward()
        optimizer.step(), optimizer.zero_grad(), losses.append(loss.item())
    unet.eval()
    results = {"losses": losses, "size": list(pipeline(2, num_inference_steps=2).images[1].size)}
    for scheduler in pipeline.scheduler, DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config):
        x = normal(2, 3, 4, 4)
        scheduler.set_timesteps(3)
        with torch.no_grad():
            for t in scheduler.timesteps:
                x = scheduler.step(unet(x, t).sample, t, x).prev_sample
        results[type(scheduler).__name__] = sample(x)
    return results


def sentences(folder, _):
    from sentence_transformers import SentenceTransformer, util
    from transformers import BertConfig, BertModel, BertTokenizer

    texts = ["a cat sat", "the dog ran to a cat", "a dog sat", "the cat ran"]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(texts).split()))]
    BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(folder / "base")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    seeded(BertModel(BertConfig(vocab_size=len(words), **sizes))).save_pretrained(folder / "base")
    SentenceTransformer(str(folder / "base")).save(str(folder / "saved"), create_model_card=False)
    model = SentenceTransformer(str(folder / "saved"))
    vectors = model.encode(texts, convert_to_tensor=True, normalize_embeddings=True)
    (hits,) = util.semantic_search(model.encode(texts[:1]), vectors, top_k=3)
    return {"vectors": sample(vectors), "similarity": sample(model.similarity(vectors, vectors)), "hits": hits}


def picture(folder, _):
    from PIL import Image
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessorPil, pipeline

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    seeded(ViTForImageClassification(ViTConfig(image_size=8, patch_size=4, num_labels=4, **sizes))).save_pretrained(
        folder
    )
    ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(folder)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 24, 3), np.uint8)).save(folder / "picture.png")
    ranking = pipeline("image-classification", str(folder))(str(folder / "picture.png"))
    return {entry["label"]: [rank, entry["score"]] for rank, entry in enumerate(ranking)}


def whisper(folder, _):
    from transformers import GenerationConfig, WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
    config = WhisperConfig(vocab_size=24, num_mel_bins=8, d_model=16, max_source_positions=50, **sizes, **tokens)
    seeded(WhisperForConditionalGeneration(config), 0.5).save_pretrained(folder)
    model, seconds = WhisperForConditionalGeneration.from_pretrained(folder), np.arange(12000) / 16000
    waveform = np.sin(3000 * seconds**2) / 2 + normal(12000).numpy() / 20
    extractor = WhisperFeatureExtractor(8, chunk_length=1)
    features = extractor(waveform, sampling_rate=16000, return_tensors="pt").input_features
    ids = model.generate(features, generation_config=GenerationConfig(max_new_tokens=4, **tokens))
    return {"features": sample(features), "ids": ids.tolist(), "loss": model(features, labels=ids).loss.item()}


if __name__ == "__main__":
    own, other, *tasks = sys.argv[1:]
    results = {"version": torch.__version__}
    for task in tasks:
        Path(own, task).mkdir(parents=True)
        results[task] = globals()[task](Path(own, task), Path(other, task) if Path(other, task).exists() else None)
    Path(own, "results.json").write_text(json.dumps(results))
