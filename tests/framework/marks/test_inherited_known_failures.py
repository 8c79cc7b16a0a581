"""The known failures of a backend, a class and its bases add up."""


def test_a_class_adds_to_the_known_failures_of_its_bases_and_backend(project):
    project.write(
        "test_sum.py",
        """
        import pytest
        from pytest_c10d import Backend, KnownFailure

        @pytest.mark.ranks(1, init=False)
        class Base:
            known_failures = [KnownFailure("Base::test_base", "torch's")]

            def test_base(self): assert False
            def test_class(self): assert False
            def test_backend(self): assert False
            def test_nobody(self): assert False

        class TestMine(Base):
            backend = Backend(
                "mine", backend="gloo", known_failures=[KnownFailure("test_backend", "backend's")]
            )
            known_failures = [KnownFailure("test_class", "class's")]
        """,
    )
    run = project.run()
    assert "torch's" in run["test_base"].reason
    assert "class's" in run["test_class"].reason
    assert "backend's" in run["test_backend"].reason
    assert run["test_nobody"].outcome == "failed"
    assert "1 failed, 3 xfailed" in run.output


def test_an_id_that_check_has_printed_covers_a_subclass_of_its_base(project):
    project.write(
        "test_mine.py",
        """
        import dataclasses
        from pytest_c10d import GLOO, KnownFailure, common

        PRINTED = KnownFailure("conformance.py::TestComm::test_barrier[gloo-2]", "as printed")

        class TestMine(common.AbstractCommTest):
            backend = dataclasses.replace(GLOO, known_failures=[PRINTED])
        """,
    )
    run = project.run("test_mine.py::TestMine::test_barrier[gloo-2]")
    assert "fixed, so remove the known failure" in run["test_barrier"].text
