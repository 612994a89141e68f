"""The roles of config fields, which decide what may change on resuming and between hosts."""

from jaxsr.config.schema import Role, find_fields_with_role, list_changed_settings


def test_roles_are_found_in_nested_groups():
    resumable_fields = find_fields_with_role(Role.RESUMABLE)
    assert {"steps", "data.val", "stop.explosion_factor"} <= resumable_fields
    assert resumable_fields.isdisjoint({"seed", "data", "data.train", "optimizer.learning_rate"})


def test_every_host_local_field_is_a_path():
    host_local_fields = find_fields_with_role(Role.HOST_LOCAL)
    assert {"workdir", "finetune.source", "data.train"} <= host_local_fields
    assert host_local_fields <= find_fields_with_role(Role.PATH)


def test_changed_settings_are_listed_by_dotted_name():
    old = {"steps": 1, "data": {"flip": True}}
    new = {"steps": 2, "data": {"flip": False}, "seed": 3}
    changes = list_changed_settings(old, new, ignore={"steps"})
    assert changes == ["data.flip (True -> False)", "seed (None -> 3)"]
