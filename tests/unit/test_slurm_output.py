"""What other versions and sites of Slurm print, which the test bed's does not."""

from clustersession.providers.slurm.commands import HostResources, read_jobs, read_shares


def test_the_queue_is_read_past_banners_and_odd_states():
    queued, ended, endless = read_jobs(
        "CLUSTER: beta\nYou have used 42|100 hours\n"
        "7|a|PENDING|2-4|1-00:00:00|1-00:00:00|2027-01-02T03:04:05||Priority\n"
        "8|b|CANCELLED by 1001|1|INVALID|30:00|N/A|g[08-09]|None\n"
        "9|c|SOMETHING_NEW|1|UNLIMITED|UNLIMITED|N/A|(null)|None\n",
        "beta",
        now=1000,
    )
    assert (queued.handle, queued.nodes, queued.start) == ("7;beta", 2, "2027-01-02 03:04:05")
    assert (queued.ends_at, queued.seconds, queued.hosts) == (87400, 86400, ())
    assert (ended.state, ended.hosts, ended.seconds) == ("CANCELLED", ("g08", "g09"), 1800)
    assert (endless.state, endless.ends_at, endless.hosts) == ("SOMETHING_NEW", None, ())


def test_each_hosts_share_is_read():
    details = """
     Nodes=a[1-2] CPU_IDs=0-3,8-11 Mem=1000 GRES=gpu:a100:2(IDX:0-1),gpu:3g.20gb:1(IDX:2)
     Nodes=b CPU_IDs=5 Mem=0 GRES=gpu:(null):4(IDX:0-3)
     Nodes=c,d CPU_IDs=0-1 Mem=0 GRES=
    """
    assert read_shares(details, hosts_with_gpus={"c"}) == {
        **dict.fromkeys(("a1", "a2"), HostResources(8, 3, 1000 << 20)),
        "b": HostResources(1, 4),
        "c": HostResources(2, 0),
        "d": HostResources(2, None),
    }
