import torch
from accelerate import Accelerator
from recipe import Net, arguments, batches, combined, leave_weights, loss_of, optimizers_of

folder, stop, options = arguments()
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
net = Net()
optimizers = [combined(net)] if options["combined"] else optimizers_of(net)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers[-1], 1.0)
model, schedule, *optimizers = accelerator.prepare(net, schedule, *optimizers)
start = 0
if (folder / "step").exists():
    accelerator.load_state(folder / "saved")
    start = int((folder / "step").read_text())
for ids in batches(accelerator.process_index, accelerator.num_processes)[start:stop]:
    with accelerator.accumulate(model):
        accelerator.backward(loss_of(model, ids))
        if accelerator.sync_gradients and options["clip"] == "norm":
            accelerator.clip_grad_norm_(model.parameters(), 0.5)
        elif accelerator.sync_gradients:
            accelerator.clip_grad_value_(model.parameters(), 0.05)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
accelerator.save_state(folder / "saved")
accelerator.wait_for_everyone()
if accelerator.is_main_process:
    (folder / "step").write_text(str(stop))
leave_weights(net, folder)
accelerator.end_training()
