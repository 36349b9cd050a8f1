"""One launch of two processes for all three frameworks, since importing them takes longest."""

import sys
from pathlib import Path

import test_accelerate_ranks
import test_corpora
import test_lightning_ranks
import test_trainer_options
import torch

from support import run_python, torchrun, warned


def test_each_framework_divides_once_and_resumes(tmp_path):
    test_corpora.write_files(tmp_path)
    test_lightning_ranks.before_two_ranks(tmp_path)
    test_trainer_options.save_for_other_ranks(tmp_path, "trained by one")
    assert run_python(*torchrun(), __file__, tmp_path).count("all is well") == 2
    test_lightning_ranks.after_two_ranks(tmp_path)
    test_corpora.after_two_ranks(tmp_path)
    test_trainer_options.check_other_ranks(tmp_path, "trained by two", 2)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with warned() as texts:
        test_lightning_ranks.on_two_ranks(folder)
    assert not [text for text in texts if "same order" in text or "same indices" in text], texts
    test_accelerate_ranks.check_all()
    test_trainer_options.check_all(folder)
    test_trainer_options.save_for_other_ranks(folder, "trained by two")
    test_trainer_options.check_other_ranks(folder, "trained by one", 1)
    test_corpora.check_all(folder, 2)
    sys.stdout.write("all is well\n")
    torch.distributed.destroy_process_group()
