from helpers import assert_close
from namespaces import linked_hosts
from recipe import STEPS, plain_training


def test_two_workers_go_on_after_one_is_killed(run_program, tmp_path):
    with linked_hosts() as (host, _):  # Ray listens on every interface, and this has no route out
        found = run_program("with_ray", [STEPS], prefix=host.prefix)
    assert sorted(path.name[-1] for path in tmp_path.glob("started-at-*")) == ["0", "4"]
    assert_close(found, plain_training())
