"""The same training as a LightningModule."""

import images
import lightning as L
from images import CHANGES


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        if "inlined" in CHANGES:  # The layers are the LightningModule's own, under other names.
            self.a, self.b, self.c, self.d, self.e, self.f = images.network().children()
        else:
            self.net = images.network()

    def loss(self, pictures, labels):
        if "inlined" in CHANGES:
            return images.criterion(self.f(self.e(self.d(self.c(self.b(self.a(pictures))).flatten(1)))), labels)
        return images.criterion(self.net(pictures), labels)

    def training_step(self, batch, index):
        return self.loss(*batch)

    def validation_step(self, batch, index):
        self.log("loss", self.loss(*batch))

    def configure_optimizers(self):
        optimizer = images.optimizer(self.parameters())
        return [optimizer], [images.schedule(optimizer)]


L.Trainer(
    accelerator="cpu",
    max_epochs=images.EPOCHS,
    gradient_clip_val=None if "no-clipping" in CHANGES else 0.5,
    logger=False,
    enable_checkpointing=False,
).fit(Classifier(), *images.loaders())
