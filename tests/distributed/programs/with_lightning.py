import lightning.pytorch as lightning
import regression
import torch
from torch.utils.data import DataLoader, DistributedSampler


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = regression.network()

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.network(batch[0]), batch[1])
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    def validation_step(self, batch):
        self.log("rank", float(self.global_rank), sync_dist=True)

    def configure_optimizers(self):
        return regression.sgd(self)


options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
options |= {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 1}
trainer = lightning.Trainer(**options)
model, data = Model(), regression.dataset()
loader = DataLoader(data, regression.BATCH // 2, sampler=DistributedSampler(data, 2, trainer.global_rank, False))
trainer.fit(model, loader)
assert trainer.validate(model, loader, verbose=False) == [{"rank": 0.5}]
manual = Model()
manual.automatic_optimization = False
lightning.Trainer(**options).fit(manual, loader)
torch.testing.assert_close(manual.state_dict(), model.state_dict())
regression.report(model)
