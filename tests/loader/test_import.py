from support import run_python, write_script


def test_importing_changes_nothing_in_torch(tmp_path):
    script = """
        from multiprocessing.reduction import ForkingPickler
        import torch
        from torch.utils.data._utils.collate import default_collate_fn_map

        def snapshot():
            owners = [torch, torch.Tensor, torch.nn.functional, torch.utils.data.DataLoader]
            tables = [default_collate_fn_map, ForkingPickler._extra_reducers]
            return [dict(table) for table in [*map(vars, owners), *tables]]

        if __name__ == "__main__":
            before = snapshot()
            import namedloader
            list(namedloader.NamedDataLoader([torch.ones(1)], num_workers=1))
            after = snapshot()
            print([k for old, new in zip(before, after) for k in new if old.get(k) is not new[k]])
    """
    assert run_python(write_script(tmp_path, script)).strip() == "[]"
