import regression
from accelerate import Accelerator
from torch.utils.data import DataLoader

accelerator, model = Accelerator(cpu=True), regression.network()
loader = DataLoader(regression.dataset(), regression.BATCH // 2)
model, optimizer, loader = accelerator.prepare(model, regression.sgd(model), loader)
regression.train(model, optimizer, loader, accelerator.backward)
assert accelerator.gather_for_metrics([accelerator.process_index], use_gather_object=True) == [0, 1]
regression.report(model)
accelerator.end_training()
