! A model that can be restarted: restarting STEPS. It begins after the step in the file "start", if there is one.
! After each step every rank writes restart.STEP.RANK, and at the end product.RANK.
! A run from the start stays at step 20, so that a test has time to break its node.
program restarting
  implicit none
  include "mpif.h"
  character(32) :: text, path
  integer :: rank, steps, first = 0, step, unit, error
  integer(8) :: state, total, began, now, rate
  logical :: resumes

  call get_command_argument(1, text)
  read (text, *) steps
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  state = rank + 1
  inquire (file="start", exist=resumes)
  if (resumes) then
    open (newunit=unit, file="start", action="read")
    read (unit, *) first
    close (unit)
    write (path, "(a,i0,a,i0)") "restart.", first, ".", rank
    open (newunit=unit, file=path, action="read", status="old")
    read (unit, *) state
    close (unit)
  end if
  do step = first + 1, steps
    call system_clock(began, rate)
    now = began
    do while (now - began < rate / 10 .or. (step == 20 .and. .not. resumes))
      call system_clock(now)
    end do
    call MPI_Allreduce(state, total, 1, MPI_INTEGER8, MPI_SUM, MPI_COMM_WORLD, error)
    state = mod(state * 48271 + total + step, 2147483647_8)
    write (path, "(a,i0,a,i0)") "restart.", step, ".", rank
    open (newunit=unit, file=trim(path) // ".part")
    write (unit, *) state
    close (unit)
    call rename(trim(path) // ".part", trim(path))
    if (rank == 0) print "(a,i0)", "step ", step
    flush (6)
  end do
  write (path, "(a,i0)") "product.", rank
  open (newunit=unit, file=path)
  write (unit, "(i0)") state
  close (unit)
  call MPI_Finalize(error)
end program restarting
