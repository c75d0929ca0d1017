"""Two sittings of DVCLive, of which the second resumes."""

from dvclive import Live

for resume, epochs in ((False, (0, 1)), (True, (2,))):
    with Live("logs/dvclive", resume=resume, save_dvc_exp=False, dvcyaml=None) as live:
        live.log_params({"batch": 4, "optimizer": {"lr": 0.1}})
        for epoch in epochs:
            live.log_metric("train/loss", 1 / (epoch + 1), timestamp=True)
            live.log_metric("eval/loss", 2 / (epoch + 1))
            live.log_metric("epoch", epoch)
            live.next_step()
        live.log_metric("test/acc", 0.75, plot=False)
        live.log_plot("rates", [{"epoch": 0, "lr": 0.1}], x="epoch", y="lr")
