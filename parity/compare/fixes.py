"""What to change, in the terms of the framework in use."""

_FIXES: dict[str, dict[str, str]] = {
    "world": {
        "torch": "start both with the same number of ranks, and call torch.distributed.init_process_group in each.",
        "accelerate": "start it with torchrun and the same number of ranks; on a CPU, pass Accelerator(cpu=True).",
        "lightning": 'give Trainer the same devices and num_nodes, with strategy="ddp".',
        "fabric": 'give Fabric the same devices and num_nodes, with strategy="ddp".',
        "trainer": "start it with torchrun and the same number of ranks; on a CPU, set use_cpu=True.",
    },
    "setup": {
        "torch": "give both the same threads (OMP_NUM_THREADS), DDP settings and hardware, or allow for it with --rtol.",
    },
    "initial-weights": {
        "torch": "call torch.manual_seed with the same seed just before the model is built, or load the same weights.",
        "lightning": "call seed_everything with the same seed just before the model is built, or load the same weights.",
        "accelerate": "call set_seed with the same seed just before the model is built, or load the same weights.",
        "trainer": "call set_seed with the same seed just before the model is built: Trainer seeds only after that.",
    },
    "architecture": {"torch": "build the same layers, with the same shapes, dtypes and tied weights."},
    "trainable": {
        "torch": "freeze the same parameters (requires_grad), and give the optimizer the same ones.",
        "lightning": "freeze the same parameters (requires_grad), and give configure_optimizers the same ones.",
    },
    "batch-size": {
        "torch": "use the same batch size for each rank, and the same drop_last.",
        "trainer": "match per_device_train_batch_size and dataloader_drop_last.",
    },
    "data-order": {
        "torch": "give both the same sampler, with its own seeded generator, and deal batches to ranks the same way.",
        "lightning": "pass your own sampler with use_distributed_sampler=False: Lightning's strides and always shuffles.",
        "fabric": "pass your own sampler, with use_distributed_sampler=False in setup_dataloaders.",
        "accelerate": "give prepare a seeded sampler over the whole data set: it deals whole batches to ranks itself.",
        "trainer": "override get_train_dataloader to use the other script's sampler, or match data_seed.",
    },
    "same-order": {
        "torch": "shuffle, and call sampler.set_epoch(epoch) at the start of each epoch.",
        "lightning": "shuffle, and make the sampler's set_epoch change its order: Lightning calls it each epoch.",
        "accelerate": "shuffle, and make the sampler's set_epoch change its order; call loader.set_epoch(epoch).",
    },
    "same-examples": {
        "torch": "give each rank its own share, with a DistributedSampler.",
        "lightning": "leave use_distributed_sampler on, or make your own sampler deal by rank.",
        "accelerate": "pass the loader through accelerator.prepare, and iterate over what it returns.",
        "fabric": "pass the loader through fabric.setup_dataloaders, and iterate over what it returns.",
    },
    "data-content": {"torch": "prepare examples the same way: tokenizer, truncation, padding, transforms and labels."},
    "train-mode": {
        "torch": "call model.train() before training, and again after each evaluation.",
        "lightning": "call .train() on the model when you build it: since 2.2, Lightning leaves the mode as it finds it.",
    },
    "precision": {
        "torch": "use the same torch.autocast, and the same torch.set_float32_matmul_precision.",
        "lightning": "give Trainer the precision that the other side uses.",
        "fabric": "give Fabric the precision that the other side uses.",
        "accelerate": "give Accelerator the mixed_precision that the other side uses.",
        "trainer": "set bf16, fp16 and tf32 in TrainingArguments as the other side has them.",
    },
    "seed": {
        "torch": "seed each rank the same way on both sides, once set-up is done: torch.manual_seed(seed + rank).",
        "lightning": "seed in on_train_start, as the other side does: torch.manual_seed(seed + self.global_rank).",
        "accelerate": "seed after prepare, as the other side does: set_seed(seed, device_specific=True).",
        "trainer": "seed in a callback's on_train_begin, as the other side does.",
    },
    "extra-draw": {
        "torch": "give every DataLoader its own generator=, since each iter() draws from the global stream, and keep "
        "other draws off that stream.",
    },
    "forward": {"torch": "compare the two models' code and configuration at that layer."},
    "loss": {"torch": "use the same loss function, reduction, weights and extra terms."},
    "loss-scale": {
        "torch": "scale the loss the same way: divide by the number of micro-batches exactly once.",
        "lightning": "return the undivided loss from training_step: Lightning divides by accumulate_grad_batches itself.",
        "accelerate": "pass the undivided loss to accelerator.backward: it divides by gradient_accumulation_steps itself.",
    },
    "window": {
        "torch": "step the optimizer after the same number of backward passes, also at the end of an epoch.",
        "lightning": "set accumulate_grad_batches to match. Lightning also closes a window at the end of each epoch.",
        "accelerate": "set gradient_accumulation_steps to match, and train inside accelerator.accumulate(model).",
        "trainer": "set gradient_accumulation_steps to match.",
    },
    "zeroing": {
        "torch": "call optimizer.zero_grad() once for each update, after optimizer.step().",
        "accelerate": "call optimizer.zero_grad() after optimizer.step(), not before backward inside accumulate().",
    },
    "gradient-sync": {
        "torch": "call the DistributedDataParallel wrapper, not the module inside it, and leave no_sync() for the last batch.",
        "accelerate": "call the model that accelerator.prepare returns, not the one that you passed to it.",
        "fabric": "call the model that fabric.setup returns, not the one that you passed to it.",
        "lightning": 'use strategy="ddp", and keep every trained module inside the LightningModule.',
    },
    "clipping": {
        "torch": "clip the same way: clip_grad_norm_ once, after the last backward pass and any unscale_.",
        "lightning": "set gradient_clip_val and gradient_clip_algorithm in Trainer to match.",
        "accelerate": "call accelerator.clip_grad_norm_ with the same limit, only when accelerator.sync_gradients.",
        "fabric": "call fabric.clip_gradients with the same limit, once before each step.",
        "trainer": "set max_grad_norm to match: Trainer clips to 1.0 unless you say otherwise.",
    },
    "gradient": {
        "torch": "look for a detach(), a hook or a custom backward there, or a loss term that only one side has."
    },
    "learning-rate": {
        "torch": "use the same base rate, warm-up and schedule length.",
        "trainer": "match learning_rate, warmup_steps and lr_scheduler_type: Trainer decays linearly unless told not to.",
    },
    "schedule-cadence": {
        "torch": "call scheduler.step() as often as the other side does.",
        "lightning": 'return {"scheduler": ..., "interval": "step"} from configure_optimizers; the default is "epoch".',
        "accelerate": "pass Accelerator(step_scheduler_with_optimizer=False), and step the scheduler once for each update.",
    },
    "optimizer": {
        "torch": "build the same optimizer with the same settings, and check the defaults that you rely on.",
        "lightning": "build the same optimizer with the same settings in configure_optimizers.",
        "trainer": "match optim, weight_decay and adam_* in TrainingArguments: Trainer exempts biases and norms from decay.",
    },
    "weights": {"torch": "look for code that changes weights or optimizer state outside optimizer.step()."},
    "evaluation": {
        "torch": "evaluate the same examples at the same updates, in eval mode, and count each example once.",
        "accelerate": "evaluate the same examples at the same updates, after model.eval(), through gather_for_metrics.",
        "lightning": "use the same validation data and val_check_interval. DistributedSampler repeats examples to even up ranks.",
    },
    "run-length": {
        "torch": "train for the same number of updates, and check that optimizer.step() is reached.",
        "lightning": "match max_epochs, max_steps and limit_train_batches, and check any early stopping.",
        "trainer": "match num_train_epochs and max_steps.",
    },
    "nondeterminism": {
        "torch": "seed every random stream, and call torch.use_deterministic_algorithms(True).",
        "lightning": "call seed_everything(seed, workers=True), and pass Trainer(deterministic=True).",
        "trainer": "call set_seed before building the model, and set full_determinism=True.",
    },
}


def fix(topic: str, framework: str = "torch") -> str:
    return _FIXES[topic].get(framework, _FIXES[topic]["torch"])
