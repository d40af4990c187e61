import dependent


def test_reaches_the_other_extension():
    assert dependent.device_name() == "cpu:0"
